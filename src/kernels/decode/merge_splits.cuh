// Finishes the rows whose keys were split among several blocks. Parts are added in order, so the bits repeat.
#pragma once

#include "kernels/decode/part_sum.cuh"

namespace foveal::decode {

/// One block for each key head and slot, which takes a slice of the rows whose part lies in that slot. Under
/// `batch_invariant`, one for each key head and sequence.
template <class Config>
struct MergeSplits {
  using Params = decode::Params;
  using Groups = ChannelGroups<Config>;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Deal& deal = params.deal;
    const rules::Sequences& sequences = params.attention.sequences;
    const int head = ptx::block_index() % deal.heads;
    const int entry = ptx::block_index() / deal.heads;
    const Split split =
        Config::kInvariant
            ? Demand<Config>(params.attention, deal, sequence_at<Config>(sequences, entry)).invariant_split(0)
            : params.partials.splits[entry];
    if (split.parts < 2) return;

    const rules::Sequence sequence = sequence_at<Config>(sequences, split.batch);
    const Groups groups(deal, sequence, split.first_row);
    const int slice = round_up(ceil_div(groups.count, Config::kInvariant ? 1 : split.parts), ptx::kWarpSize);
    const int end = lesser((split.part + 1) * slice, groups.count);
    for (int group = split.part * slice + ptx::thread_index(); group < end; group += kMergingThreads) {
      const int row = Groups::row(group);
      const int channel = Groups::channel(group);
      if (channel >= params.out.width) continue;
      sum_parts(params, split, head, row, channel)
          .template finish<typename Config::Result>(params, sequence, {deal, head, split.first_row + row},
                                                    channel);
    }
  }

 private:
  static constexpr int kPartsAtOnce = 16;

  FOVEAL_DEVICE static PartSum sum_parts(const Params& params, const Split& split, int head, int row,
                                         int channel) {
    const Partials& partials = params.partials;
    PartSum total;
    FOVEAL_NO_UNROLL
    for (int first = 0; first < split.parts; first += kPartsAtOnce) {
      PartSum parts[kPartsAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i) {
        if (first + i >= split.parts) continue;
        const i64 index = partials.index(params.deal, split.slot(first + i), head, row);
        parts[i] = {partials.stats[index], *reinterpret_cast<const Channels*>(
                                               partials.values + index * Config::kValueSize + channel)};
      }
      total.add(parts);
    }
    return total;
  }
};

}  // namespace foveal::decode
