// Keys that no query's band reaches are padding, and may hold NaN. Hiding their scores is not enough, since 0
// times NaN is NaN. TMA zeroes those that follow the keys in use, but it can clip only one end of
// a tile, so the consumers clear those that come before.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

/// What TMA may read of an item's keys.
FOVEAL_DEVICE rules::Span loaded_keys(const Work& work) {
  return {work.sequence.keys.start, work.keys_in_use.end};
}

/// For tiles that have landed and begin at `first_key`. A warpgroup takes part. Each clears all that it
/// reads, so none waits for another.
template <class... Tiles>
FOVEAL_DEVICE void clear_unused_keys(const Work& work, int first_key, Tiles&... tiles) {
  const int rows = work.keys_in_use.begin - first_key;
  if (!ptx::any_lane(rows > 0)) return;
  // Or the compiler would keep what it derives from this in registers throughout the kernel.
  u32 pinned = threadIdx.x;
  ptx::fence_operand(pinned);
  const auto thread = static_cast<int>(pinned);
  const auto clear = [&]<class Tile>(Tile& tile) {
    FOVEAL_NO_UNROLL
    for (int i = thread % ptx::kWarpgroupSize; i < rows * Tile::kRowBytes / 16; i += ptx::kWarpgroupSize) {
      FOVEAL_UNROLL
      for (auto& panel : tile.storage) reinterpret_cast<FourWords*>(panel)[i] = {};
    }
  };
  (clear(tiles), ...);
  ptx::fence_async_proxy();
  // The forward's ping-pong has the barriers before these.
  constexpr int kFirstBarrier = 8;
  ptx::sync_threads(kFirstBarrier + thread / ptx::kWarpgroupSize, ptx::kWarpgroupSize);
}

}  // namespace foveal::sm90
