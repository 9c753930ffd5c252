// Walks through the key tiles that a block of queries visits, and says which of its panels take part in each.
#pragma once

#include <array>
#include <utility>

#include "cpu/simd/tiles.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

template <class Mask>
class TileWalk {
 public:
  TileWalk(const Mask& mask, Interval block, int key_count)
      : key_count_(key_count), panel_count_(Panel::count(block)), tiles_(mask.key_tiles(block, kTileKeys)) {
    for (int index = 0; index < panel_count_; ++index) {
      cursors_[index].tiles = mask.key_tiles(Panel(block, index).queries, kTileKeys);
    }
  }

  /// Moves on to the next tile, if there is one.
  bool advance() {
    if (step_ + 1 == tiles_.steps()) return false;
    const int tile = tiles_.tile(++step_);
    panels_ = {panel_count_, 0};
    for (int index = 0; index < panel_count_; ++index) {
      Cursor& cursor = cursors_[index];
      const bool visits = cursor.step < cursor.tiles.steps() && cursor.tiles.tile(cursor.step) == tile;
      cursor.partial = !visits || cursor.tiles.partial(cursor.step);
      if (!visits) continue;
      ++cursor.step;
      panels_ = {lesser(panels_.begin, index), index + 1};
    }
    return true;
  }

  /// The tile's keys, which end with the sequence.
  [[nodiscard]] Interval keys() const { return keys_at(step_); }
  [[nodiscard]] Interval next_keys() const {
    return step_ + 1 < tiles_.steps() ? keys_at(step_ + 1) : Interval{};
  }
  /// From the first panel that visits the tile to the last.
  [[nodiscard]] Interval panels() const { return panels_; }
  /// Whether a panel needs the element test in this tile.
  [[nodiscard]] bool partial(const Panel& panel) const { return cursors_[panel.index].partial; }

 private:
  using Tiles = decltype(std::declval<const Mask&>().key_tiles(Interval{}, kTileKeys));

  /// A panel's place among its own tiles, which are some of the block's.
  struct Cursor {
    Tiles tiles{};
    int step = 0;
    bool partial = false;
  };

  [[nodiscard]] Interval keys_at(int step) const {
    const int first = tiles_.tile(step) * kTileKeys;
    return {first, lesser(first + kTileKeys, key_count_)};
  }

  int key_count_;
  int panel_count_;
  Tiles tiles_;
  int step_ = -1;
  std::array<Cursor, kMaxPanels> cursors_{};
  Interval panels_{};
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
