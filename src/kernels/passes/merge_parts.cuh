// Adds up, in a fixed order, what the parts of a split tile have left. Each part has one or more blocks
// here, which take their shares of the tile's rows.
//
// A gradient's parts have no stats. They count as m = 0 and l = 0, which makes their merge a plain sum.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/softmax/part_epilogue.cuh"

namespace foveal::passes {

template <class Config>
concept MergePartsConfig = requires {
  typename Config::Result;      // The dtype that it stores.
  bool{Config::kLargestScore};  // It stores each row's largest score too.
  bool{Config::kChunks};        // The parts are chunks, which one thread merges in order.
};

template <MergePartsConfig Config>
struct MergeParts {
  using Params = MergePartsParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const int blocks = ptx::block_count() / params.tensors;
    const int parts = params.state != nullptr ? params.state->parts : params.part_count;
    if (parts == 0) return;
    const int block = ptx::block_index() / params.tensors;
    const int blocks_of_part = blocks / parts;
    if (block >= blocks_of_part * parts) return;
    const Work work = params.works[block % parts];
    merge(params, work, ptx::block_index() % params.tensors,
          block / parts * work.part.count + work.part.index, blocks_of_part * work.part.count);
  }

 private:
  /// For each thread.
  static constexpr int kChannels = 8;
  static constexpr int kPartsAtOnce = Config::kChunks ? 5 : 4;
  using Sum = PartSum<kChannels>;

  /// This is one of the `blocks` that share the tile.
  FOVEAL_DEVICE static void merge(const Params& params, const Work& work, int tensor, int block, int blocks) {
    const Part& part = work.part;
    const Divisor& packed_heads = params.attention.packed_heads;
    const rules::Span span = params.owns_keys ? work.sequence.keys : work.sequence.queries;
    const int groups_in_row = params.parts[tensor].out.width / kChannels;
    if (groups_in_row == 0) return;
    const int groups = lesser(params.tile_rows, span.length * packed_heads - work.first_row) * groups_in_row;

    // Lanes share a group only as far as they would otherwise be idle, since that scatters their loads.
    const int ways = lesser(ceil_div(part.count, kPartsAtOnce), kMergingThreads * blocks / groups);
    const PartLanes lanes(Config::kChunks ? 1 : ways);
    FOVEAL_NO_UNROLL
    for (int first = (ptx::warp_index() * blocks + block) * lanes.groups; first < groups;
         first += kMergingThreads / ptx::kWarpSize * blocks * lanes.groups) {
      const int group = first + lanes.group;
      const int row = group / groups_in_row;
      const int channel = group % groups_in_row * kChannels;
      Sum sum;
      FOVEAL_NO_UNROLL
      for (int index = lanes.way; index < part.count && group < groups; index += kPartsAtOnce * lanes.ways) {
        Sum parts[kPartsAtOnce];
        FOVEAL_UNROLL
        for (int i = 0; i < kPartsAtOnce; ++i) {
          const int other = index + i * lanes.ways;
          // Chunks are merged last to first.
          if (other < part.count)
            parts[i] = read(params, tensor, part.number - part.index + part.count - 1 - other, row, channel);
        }
        if constexpr (Config::kChunks) {
          FOVEAL_UNROLL
          for (const Sum& chunk : parts) sum.add_chunk(chunk);
        } else {
          sum.add(parts);
        }
      }
      if constexpr (!Config::kChunks) sum.add_lanes<Config::kLargestScore>(lanes.groups);
      if (group >= groups || lanes.way != 0) continue;
      const RowPlace place = RowPlace::packed(work.first_row + row, work.head, packed_heads);
      const PartEpilogue<typename Config::Result, Config::kLargestScore> epilogue(
          params.attention, params.results[tensor], work.sequence, place.head, span.start + place.query,
          channel);
      Config::kChunks ? epilogue.store_chunks(sum) : epilogue.store(sum);
    }
  }

  FOVEAL_DEVICE static Sum read(const Params& params, int tensor, int number, int row, int channel) {
    const ForwardParts& parts = params.parts[tensor];
    return {
        parts.stats != nullptr ? parts.stats[number * params.tile_rows + row] : PartStats{},
        *reinterpret_cast<const Vector<float, kChannels>*>(parts.out.row<float>({}, number, row) + channel)};
  }
};

}  // namespace foveal::passes
