// Split-KV's second kernel finishes the rows whose keys were split among several blocks. Parts are added in a
// fixed order, so the bits repeat. A block finds its work from the lengths, before it waits for the parts.
#pragma once

#include "kernels/families/decode/config.cuh"
#include "kernels/families/decode/row_sums.cuh"
#include "kernels/families/decode/stream_k.cuh"

namespace foveal::decode {

/// One block for each key head and worker. A worker continues at most one tile of rows, and all that continue
/// a tile share its merging. With `own_parts`, one block for each key head and sequence.
template <SplitKvConfig Config>
class MergeSplits {
 public:
  using Params = decode::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::release_next_kernel();
    const int entry = ptx::block_index() / params.split_kv.heads;
    MergeSplits task(params);
    if constexpr (Config::kByOwnLength) {
      const SequenceWork<Config> work(params, entry);
      task.take(work.sequence(), 0, work.own_splits(0).slots());
    } else {
      __shared__ LineScratch<typename Config::Position, kMergingWarps> scratch;
      for_each_split<Config, true>(params, entry, scratch,
                                   [&](const rules::Sequence& sequence, const KvSplit<Config>& split) {
                                     const SplitSlots slots = split.splits.slots();
                                     if (slots.part > 0) task.take(sequence, split.first_row, slots);
                                   });
    }
    if (task.slots_.parts > 1) task.merge();
    // Whatever follows this kernel must follow the previous one too.
    ptx::await_previous_kernel();
  }

 private:
  using Groups = ChannelGroups<Config>;

  static constexpr int kMergingWarps = merging_warps(Config::kTileRows, Config::kValueSize);
  static constexpr int kPartsAtOnce = 8;

  FOVEAL_DEVICE explicit MergeSplits(const Params& params) : params_(params) {}

  FOVEAL_DEVICE void take(const rules::Sequence& sequence, int first_row, const SplitSlots& slots) {
    sequence_ = sequence;
    first_row_ = first_row;
    slots_ = slots;
  }

  FOVEAL_DEVICE void merge() const {
    const PartLanes lanes(ceil_div(slots_.parts, kPartsAtOnce));
    const Groups groups(params_.split_kv, sequence_, first_row_);
    const int blocks = Config::kByOwnLength ? 1 : slots_.parts - 1;
    const int warp = ptx::warp_index() * blocks + (Config::kByOwnLength ? 0 : slots_.part - 1);
    FOVEAL_NO_UNROLL
    for (int first = warp * lanes.groups; first < groups.count;
         first += kMergingWarps * blocks * lanes.groups) {
      const int group = first + lanes.group;
      const int row = Groups::row(group);
      const int channel = Groups::channel(group);
      const bool exists = group < groups.count && channel < params_.results.out.width;
      // Only the row's head is used to read memory, and that exists in any case.
      const auto epilogue = epilogue_of<Config>(
          params_, sequence_, place_of_row(params_.split_kv, head_, first_row_ + row), channel);
      PartSum sum = sum_parts(exists ? lanes.way : slots_.parts, lanes.ways, row, channel);
      sum.add_lanes<Config::kLargestScore>(lanes.groups);
      if (exists && lanes.way == 0) epilogue.store(sum);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE PartSum sum_parts(int first_part, int stride, int row, int channel) const {
    const Partials& partials = params_.partials;
    const auto index_of = [&](int slot) { return partials.index(params_.split_kv, slot, head_, row); };
    // All that follows the wait adds to the call's time, so the indices are ready before it.
    int first_index = index_of(slots_.slot(first_part));
    int index = index_of(slots_.base_slot + first_part);
    const int distance = stride * (index_of(1) - index_of(0));
    PartSum total;
    FOVEAL_NO_UNROLL
    for (int left = slots_.parts - first_part; left > 0; left -= kPartsAtOnce * stride, first_index = index) {
      ptx::await_previous_kernel();
      PartSum parts[kPartsAtOnce];
      FOVEAL_UNROLL
      for (int i = 0; i < kPartsAtOnce; ++i, index += distance) {
        const int own = i == 0 ? first_index : index;
        if (i * stride < left)
          parts[i] = {partials.stats[own], partial_channels<Config>(partials, own, channel)};
      }
      total.add(parts);
    }
    return total;
  }

  const Params& params_;
  int head_ = ptx::block_index() % params_.split_kv.heads;
  rules::Sequence sequence_;
  int first_row_ = 0;
  SplitSlots slots_;
};

}  // namespace foveal::decode
