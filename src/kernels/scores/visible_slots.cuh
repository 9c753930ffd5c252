// Which of a thread's elements of a tile are visible.
#pragma once

#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// Bit `slot` of word `half` tells whether that element is. One instruction (R2P) turns several bits into
/// predicates, which makes this cheaper than comparing each position.
struct VisibleSlots {
  u32 rows[2] = {~0U, ~0U};

  FOVEAL_DEVICE void operator&=(const VisibleSlots& other) {
    rows[0] &= other.rows[0], rows[1] &= other.rows[1];
  }
};

/// A thread's place in an array of tiles that a pre-pass has packed, [tiles, owned rows, lanes of a quad].
template <class Config>
class PackedSlots {
 public:
  FOVEAL_DEVICE PackedSlots(u32* tiles, i64 tile, u32 row)
      : upper_(tiles + 4 * (tile * kRows + row % kRows) + lane_in_quad()) {}

  [[nodiscard]] FOVEAL_DEVICE VisibleSlots read(i64 tiles_later = 0) const {
    const u32* upper = upper_ + tiles_later * 4 * kRows;
    return {{upper[0], upper[kToLower]}};
  }

  FOVEAL_DEVICE void write(const VisibleSlots& slots) const {
    upper_[0] = slots.rows[0], upper_[kToLower] = slots.rows[1];
  }

 private:
  static constexpr int kRows = Config::kOwnsKeys ? Config::kTileKeys : Config::kTileQueries;
  static constexpr int kToLower = 4 * 8;

  u32* upper_;
};

}  // namespace foveal
