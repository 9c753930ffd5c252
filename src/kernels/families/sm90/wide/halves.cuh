// A wide result fills the registers of two warpgroups. The leader computes all the weights of a step (P or
// dS) and the upper channels of the result. It hands the weights to the follower, which has the lower
// channels.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/tiles/gather.cuh"

namespace foveal::sm90::wide {

/// The lower half ends on a panel of its tile. The follower has registers to spare, so it gets the larger
/// one.
constexpr int lower_channels(int channels) { return round_up(channels / 2, 64); }

/// Starts result += weights * tile, for the tile's channels from `first_channel` on.
template <class Config, int kWidth, class Weights, class Tile>
FOVEAL_DEVICE void add_weighted_async(Accumulator<kWidth>& result, Weights&& weights, const Tile& tile,
                                      int first_channel = 0) {
  // A helping warpgroup leaves each thread only 128 registers at the launch.
  if constexpr (kWidth > (Config::kProducerWarps == kWarpsInGroup ? 192 : 256)) {
    mma_accumulate_halves_async(result, weights, columns_of(tile, first_channel));
  } else {
    mma_accumulate_async(result, weights, columns_of(tile, first_channel));
  }
}

/// A warp begins copying a block's 64 rows. row(i) is the start of row i, or null for zeros.
template <class Tile, class Row>
FOVEAL_DEVICE void gather_owned(Tile& tile, int width, Row row) {
  FOVEAL_NO_UNROLL
  for (int first = 0; first < kWarpgroupRows; first += kWarpRows)
    gather_rows<kWarpRows, 16, ptx::Reuse::likely>(tile, first, row(first + ptx::lane() % kWarpRows), width);
}

/// Waits for a stage. The tensor cores see what cp.async wrote only after a fence.
template <bool kGathered, class Stage, int kStages>
FOVEAL_DEVICE Stage& take(Ring<Stage, kStages>& ring) {
  Stage& stage = ring.wait();
  if constexpr (kGathered) ptx::fence_async_proxy();
  return stage;
}

}  // namespace foveal::sm90::wide
