// A product with 64 columns reads shared memory as fast as that can go, and half of that is for the left
// factor. An owned tile is the same in every step, so spare registers hold its first channels.
//
// No other product of the loop may have both the same width and a factor in registers, or ptxas 13.0 may give
// the two factors the same registers.
#pragma once

#include "kernels/families/sm90/mma.cuh"

namespace foveal::sm90 {

/// A warp's rows of a tile, as far as kChannels.
template <class Element, int kChannels>
class HeldRows {
 public:
  template <class Tile>
  FOVEAL_DEVICE void read(const Tile& tile, WarpCoords coords) {
    if constexpr (kChannels > 0) held_ = tile.template columns<kChannels>(0).read_rows(coords.warp_row());
  }

  /// Starts c = a b, where `a` is the warpgroup's rows of that tile.
  template <int kWidth, class A, class B>
  FOVEAL_DEVICE void multiply(Accumulator<kWidth>& c, A a, B b) const {
    if constexpr (kChannels == 0) {
      mma_async(c, a, b);
    } else {
      mma_async(c, held_, a, b);
    }
  }

 private:
  Operand<Element, greater(kChannels, 16)> held_;
};

}  // namespace foveal::sm90
