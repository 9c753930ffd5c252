// Adds up the partial results of a row whose keys were shared among warps or blocks.
//
//   m = max(m_i)      l = sum(exp(m_i - m) * l_i)      O = sum(exp(m_i - m) * O_i)
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/softmax/chunk_sums.cuh"
#include "kernels/softmax/results.h"

namespace foveal {

/// A few channels of one row's unnormalised output.
template <int kChannels>
struct PartSum {
  PartStats stats = no_keys();
  Vector<float, kChannels> channels{};

  /// Taking several parts at once lets all their loads be in flight together.
  template <int kCount>
  FOVEAL_DEVICE void add(const PartSum (&parts)[kCount]) {
    float row_max = stats.row_max;
    FOVEAL_UNROLL
    for (const PartSum& part : parts) row_max = ptx::max(row_max, part.stats.row_max);
    const PartSum earlier = *this;
    *this = {{row_max, 0, stats.largest}};
    include(earlier);
    FOVEAL_UNROLL
    for (const PartSum& part : parts) include(part);
  }

  /// Adds the next chunk, with the very roundings of a block that takes all of them.
  FOVEAL_DEVICE void add_chunk(const PartSum& chunk) {
    const ChunkWeights weights(stats, chunk.stats);
    FOVEAL_UNROLL
    for (int i = 0; i < kChannels; ++i)
      channels.values[i] = weights(channels.values[i], chunk.channels.values[i]);
  }

  /// Adds up the lanes whose indices differ in the bits from `lowest_bit` up.
  template <bool kLargestScore>
  FOVEAL_DEVICE void add_lanes(int lowest_bit) {
    float row_max = stats.row_max;
    for (int bit = lowest_bit; bit < ptx::kWarpSize; bit *= 2)
      row_max = ptx::max(row_max, ptx::exchange(row_max, bit));
    const PartSum own = *this;
    *this = {{row_max, 0, stats.largest}};
    include(own);
    for (int bit = lowest_bit; bit < ptx::kWarpSize; bit *= 2) {
      stats.sum += ptx::exchange(stats.sum, bit);
      if constexpr (kLargestScore) stats.largest = ptx::max(stats.largest, ptx::exchange(stats.largest, bit));
      FOVEAL_UNROLL
      for (float& channel : channels.values) channel += ptx::exchange(channel, bit);
    }
  }

 private:
  FOVEAL_DEVICE void include(const PartSum& part) {
    const float row_max = stats.row_max == -ptx::infinity() ? 0 : stats.row_max;
    const float factor = ptx::exp2((part.stats.row_max - row_max) * kLog2E);
    stats.sum += factor * part.stats.sum;
    stats.largest = ptx::max(stats.largest, part.stats.largest);
    FOVEAL_UNROLL
    for (int i = 0; i < kChannels; ++i) channels.values[i] += factor * part.channels.values[i];
  }
};

/// How a warp merges: several lanes may share a group of channels, and each then loads some of its parts.
struct PartLanes {
  /// The lanes on one group, and the groups that the warp takes.
  int ways = 1;
  int groups;
  /// This lane's place among each.
  int way;
  int group;

  FOVEAL_DEVICE explicit PartLanes(int wanted_ways) {
    while (ways < lesser(wanted_ways, ptx::kWarpSize)) ways *= 2;
    groups = ptx::kWarpSize / ways;
    way = ptx::lane() / groups;
    group = ptx::lane() - way * groups;
  }
};

}  // namespace foveal
