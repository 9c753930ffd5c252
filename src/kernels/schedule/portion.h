// A backward that stores dS has room for only part of it, and so takes its tiles of keys in portions.
#pragma once

#include "rules/divisor.h"

namespace foveal {

/// Every `tile_stride`-th tile of keys of some key heads. Under a causal mask, such tiles are as long on
/// average as all of them.
struct Portion {
  /// Counts over all sequences.
  int first_head = 0;
  int heads = 0;
  /// Less than the stride.
  int first_tile = 0;
  Divisor tile_stride{};

  /// How many of its tiles come before that one.
  [[nodiscard]] FOVEAL_PORTABLE int tiles_before(int tile) const {
    return (tile - first_tile + tile_stride - 1) / tile_stride;
  }

  [[nodiscard]] FOVEAL_PORTABLE int tile(int number) const { return first_tile + number * tile_stride; }
};

}  // namespace foveal
