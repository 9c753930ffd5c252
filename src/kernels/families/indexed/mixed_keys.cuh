// Gathers the keys of a latent cache that holds each in three pieces: k = [narrow * scales, tail].
#pragma once

#include "kernels/families/indexed/params.h"
#include "kernels/scores/key_place.cuh"
#include "kernels/tiles/gather.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal::indexed {

/// As in tiles/gather.cuh, a warp fills kCount rows, and lane i has found row i. In a row, each lane takes 16
/// narrow channels and 8 of the tail.
template <class Config, int kCount, class Tile>
FOVEAL_DEVICE void gather_mixed(Tile& tile, int first_row, const KeyPlace<Config::kPaged>& place,
                                const Params& params, const rules::Sequence& sequence, int key_head) {
  using Element = typename Config::Element;
  using Scale = Either<Config::kExponentScales, unsigned char, float>;
  constexpr int kAtOnce = 4;
  const auto* own_narrow = place.template in<e4m3>(params.k, sequence, key_head);
  const auto* own_scales = place.template in<Scale>(params.k_scales, sequence, key_head);
  const auto* own_tail = place.template in<Element>(params.tail, sequence, key_head);
  const int narrow_column = 16 * ptx::lane();
  const int tail_column = 8 * ptx::lane();
  const bool has_narrow = narrow_column < Config::kNarrowChannels;
  const bool has_tail = tail_column < Config::kHeadSize - Config::kNarrowChannels;

  FOVEAL_NO_UNROLL
  for (int first = 0; first < kCount; first += kAtOnce) {
    FourWords bytes[kAtOnce] = {};
    FourWords tails[kAtOnce] = {};
    Scale scales[kAtOnce] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const e4m3* narrow = ptx::value_of_lane(own_narrow, first + i);
      const Scale* factors = ptx::value_of_lane(own_scales, first + i);
      const Element* tail = ptx::value_of_lane(own_tail, first + i);
      if (narrow != nullptr && has_narrow) {
        ptx::read_four_words(narrow + narrow_column, bytes[i].values);
        scales[i] = factors[narrow_column / Config::kScaledRun * params.k_scales.strides.channel];
      }
      if (narrow != nullptr && has_tail) ptx::read_four_words(tail + tail_column, tails[i].values);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first_row + first + i;
      const float scale = Config::kExponentScales ? power_of_two(scales[i]) : scales[i];
      FOVEAL_UNROLL
      for (int piece = 0; has_narrow && piece < 2; ++piece)
        tile.template at<FourWords>(row, narrow_column + 8 * piece) =
            dequantised<Element, e4m3>(bytes[i], piece, scale);
      if (has_tail) tile.template at<FourWords>(row, Config::kNarrowChannels + tail_column) = tails[i];
    }
  }
}

}  // namespace foveal::indexed
