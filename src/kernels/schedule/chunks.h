// Chunks: runs of key tiles at fixed positions, which give a token the same bits in training, prefill and
// decode. The forward sums each chunk from zero and merges them last to first; see softmax/chunk_sums.cuh. It
// then makes no difference whether one block takes all of a row's chunks, or each has a block of its own.
#pragma once

#include "rules/portable.h"

namespace foveal {

/// A chunk is 4 spans at first, so that a short cache can fill the GPU. Its size then doubles each time that
/// its position quadruples, up to 32, so that a long row has few to merge. A span is one tile, or two narrow
/// ones.
template <class Count>
class Chunks {
 public:
  FOVEAL_PORTABLE constexpr explicit Chunks(Count tile_keys)
      : tile_keys_(tile_keys), span_bits_(tile_keys < 96 ? 1 : 0) {}

  [[nodiscard]] FOVEAL_PORTABLE constexpr int of_tile(int tile) const {
    const int span = tile >> span_bits_;
    return lesser(lesser(span >> 2, 2 + (span >> 3)), lesser(6 + (span >> 4), 14 + (span >> 5)));
  }

  [[nodiscard]] FOVEAL_PORTABLE constexpr int first_tile(int chunk) const {
    return greater(greater(4 * chunk, 8 * (chunk - 2)), greater(16 * (chunk - 6), 32 * (chunk - 14)))
           << span_bits_;
  }

  /// Tiles come last to first, so this is where a walk enters a chunk.
  [[nodiscard]] FOVEAL_PORTABLE constexpr bool ends_with(int tile) const {
    return of_tile(tile + 1) != of_tile(tile);
  }

  /// Those that hold these keys.
  [[nodiscard]] FOVEAL_PORTABLE constexpr Interval of_keys(Interval keys) const {
    if (keys.size() == 0) return {};
    return {of_tile(keys.begin / tile_keys_), of_tile((keys.end - 1) / tile_keys_) + 1};
  }

 private:
  Count tile_keys_;
  int span_bits_;
};

}  // namespace foveal
