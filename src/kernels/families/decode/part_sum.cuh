// Adds up the partial results of a row: first those of a block's warps, then those of the blocks that shared
// it.
//
//   m = max(m_i)      l = sum(exp(m_i - m) * l_i)      O = sum(exp(m_i - m) * O_i)
#pragma once

#include "kernels/families/decode/params.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal::decode {

using Channels = Vector<float, kChannelsInThread>;

template <class Config>
FOVEAL_DEVICE Channels& partial_channels(const Partials& partials, int index, int channel) {
  using Row = Channels[Config::kValueSize / kChannelsInThread];
  return reinterpret_cast<Row*>(partials.values)[index][channel / kChannelsInThread];
}

/// A few channels of one row's unnormalised output.
struct PartSum {
  PartStats stats{-ptx::infinity(), 0};
  Channels channels{};

  /// Taking several parts at once lets all their loads be in flight together.
  template <int kCount>
  FOVEAL_DEVICE void add(const PartSum (&parts)[kCount]) {
    float row_max = stats.row_max;
    FOVEAL_UNROLL
    for (const PartSum& part : parts) row_max = ptx::max(row_max, part.stats.row_max);
    const PartSum earlier = *this;
    *this = {{row_max, 0}};
    include(earlier);
    FOVEAL_UNROLL
    for (const PartSum& part : parts) include(part);
  }

  /// Adds up the lanes whose indices differ in the bits from `lowest_bit` up.
  FOVEAL_DEVICE void add_lanes(int lowest_bit) {
    float row_max = stats.row_max;
    for (int bit = lowest_bit; bit < ptx::kWarpSize; bit *= 2)
      row_max = ptx::max(row_max, ptx::exchange(row_max, bit));
    const PartSum own = *this;
    *this = {{row_max, 0}};
    include(own);
    for (int bit = lowest_bit; bit < ptx::kWarpSize; bit *= 2) {
      stats.sum += ptx::exchange(stats.sum, bit);
      FOVEAL_UNROLL
      for (float& channel : channels.values) channel += ptx::exchange(channel, bit);
    }
  }

 private:
  FOVEAL_DEVICE void include(const PartSum& part) {
    const float row_max = stats.row_max == -ptx::infinity() ? 0 : stats.row_max;
    const float factor = ptx::exp2((part.stats.row_max - row_max) * kLog2E);
    stats.sum += factor * part.stats.sum;
    FOVEAL_UNROLL
    for (int i = 0; i < kChannelsInThread; ++i) channels.values[i] += factor * part.channels.values[i];
  }
};

/// Numbers the groups of channels in a tile of rows, each of which is one thread's task.
template <class Config>
struct ChannelGroups {
  static constexpr int kInRow = Config::kValueSize / kChannelsInThread;

  int count;

  FOVEAL_DEVICE ChannelGroups(const SplitKv& split_kv, const rules::Sequence& sequence, int first_row)
      : count(lesser(sequence.queries.length * split_kv.group_size - first_row, Config::kTileRows) * kInRow) {
  }

  FOVEAL_DEVICE static int row(int group) { return group / kInRow; }
  FOVEAL_DEVICE static int channel(int group) { return group % kInRow * kChannelsInThread; }
};

}  // namespace foveal::decode
