// Under a mask's lists of blocks, each owned tile has a list of the tiles that it streams; see
// passes/list_blocks.cuh.
#pragma once

#include "kernels/tiles/tile_numbers.h"
#include "rules/divisor.h"

namespace foveal {

struct alignas(8) ListedTile {
  /// The streamed tile's number * `members` + the member.
  int position;
  /// See BlockCells.
  u32 cells;
};

struct TileLists {
  /// [numbers, heads], as runs of `tiles`. Each is in rising order and has no repeats.
  Interval* runs = nullptr;
  ListedTile* tiles = nullptr;
  TileNumbers numbers{};
  int heads = 1;
  /// How many query heads in a row one list serves.
  Divisor heads_served{};
  /// A tile of keys serves a whole GQA group. If its heads have different blocks, they are its members.
  Divisor members{};

  /// For a tile's number, and the first query head that it serves.
  [[nodiscard]] FOVEAL_PORTABLE Interval run(i64 number, int head) const {
    return runs[number * heads + head / heads_served];
  }
};

}  // namespace foveal
