// Block masks reach a tile cell by cell; see rules/block_mask.h. A tile meets at most 2 x 2 cells, which the
// parities of their two numbers tell apart. So a set of them is four bits.
#pragma once

#include "kernels/scores/place.cuh"
#include "rules/block_mask.h"

namespace foveal {

FOVEAL_DEVICE u32 cell_parity(u32 position) { return position / rules::kCellRows % 2; }

FOVEAL_DEVICE u32 cell_of(int query, int key) { return 1U << (2 * cell_parity(query) + cell_parity(key)); }

/// The cells that a part of a tile meets. Neither interval is empty.
FOVEAL_DEVICE u32 cells_of(Interval queries, Interval keys) {
  return cell_of(queries.begin, keys.begin) | cell_of(queries.begin, keys.end - 1) |
         cell_of(queries.end - 1, keys.begin) | cell_of(queries.end - 1, keys.end - 1);
}

/// The cells of a tile that lie in visible blocks, and those among them in whole blocks, in one byte.
struct BlockCells {
  u32 bits = 0;

  FOVEAL_DEVICE static BlockCells of(u32 cells, bool whole) { return {whole ? cells << 4 | cells : cells}; }

  [[nodiscard]] FOVEAL_DEVICE u32 visible() const { return bits % 16; }

  /// As in Step, for a tile that meets the cells `in_tile`.
  [[nodiscard]] FOVEAL_DEVICE int tests(u32 in_tile, bool has_function) const {
    const u32 left_to_function = has_function ? visible() & ~(bits >> 4) : 0;
    return static_cast<int>((in_tile & ~visible()) * kHiddenCells | left_to_function * kFunctionCells);
  }
};

/// The slots of a row that lie in some `cells`. Where heads are packed, `row` is the query.
template <int kColumns, bool kTransposed>
FOVEAL_DEVICE u32 slots_in_cells(u32 cells, int row, int first_column) {
  constexpr int kSide = rules::kCellRows;
  const auto holds = [&](int column) {
    return (cells & (kTransposed ? cell_of(column, row) : cell_of(row, column))) != 0;
  };
  const int in_first = kColumns % kSide == 0 ? kSide : kSide - first_column % kSide;
  const u32 of_first = ptx::low_bits(in_first / 4);
  return (holds(first_column) ? of_first : 0) |
         (kSide % kColumns != 0 && holds(first_column + kSide) ? ~of_first : 0);
}

}  // namespace foveal
