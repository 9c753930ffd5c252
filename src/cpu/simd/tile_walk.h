// Walks through the key tiles that a block of queries visits, and says which of its panels take part in each.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "cpu/masks/head_mask.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/tiling.h"
#include "rules/band.h"
#include "rules/portable.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

class TileWalk {
 public:
  TileWalk(const HeadMask& mask, Interval block, int key_count)
      : mask_(mask),
        block_(block),
        key_count_(key_count),
        band_tiles_(mask.band().key_tiles(block, kTileKeys)),
        next_tile_(mask.next_tile(block, band_tiles_, band_tiles_.tiles.begin)) {
    for (int index = 0; index < Panel::count(block); ++index) {
      panel_band_tiles_[index] = mask.band().key_tiles(Panel(block, index).queries, kTileKeys);
    }
  }

  /// Moves on to the next tile, if there is one.
  bool advance() {
    if (next_tile_ >= band_tiles_.tiles.end) return false;
    tile_ = next_tile_;
    next_tile_ = mask_.next_tile(block_, band_tiles_, tile_ + 1);
    run_count_ = 0;
    for (int index = 0; index < Panel::count(block_); ++index) {
      classes_[index] = mask_.classify(Panel(block_, index).queries, panel_band_tiles_[index], tile_);
      if (classes_[index].together() == rules::TileClass::hidden) continue;
      if (run_count_ == 0 || runs_[run_count_ - 1].end != index) runs_[run_count_++].begin = index;
      runs_[run_count_ - 1].end = index + 1;
    }
    return true;
  }

  [[nodiscard]] Interval keys() const { return keys_of_tile(tile_, key_count_); }
  [[nodiscard]] Interval next_keys() const {
    return next_tile_ < band_tiles_.tiles.end ? keys_of_tile(next_tile_, key_count_) : Interval{};
  }
  /// The panels that visit the tile, as runs of neighbours.
  [[nodiscard]] std::span<const Interval> panel_runs() const { return {runs_.data(), run_count_}; }
  [[nodiscard]] TileClasses classes(const Panel& panel) const { return classes_[panel.index]; }

 private:
  const HeadMask& mask_;
  Interval block_;
  int key_count_;
  rules::TileRange band_tiles_;
  std::array<rules::TileRange, kMaxPanels> panel_band_tiles_;
  int tile_ = 0;
  int next_tile_;
  std::array<TileClasses, kMaxPanels> classes_;
  std::array<Interval, kMaxPanels> runs_;
  std::size_t run_count_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
