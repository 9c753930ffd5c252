// Where a thread's part of a score tile lies.
#pragma once

#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// The element tests that a tile needs, as bits.
inline constexpr int kBandTest = 1;
/// A column mask has two intervals, and the second has the next bit.
inline constexpr int kIntervalTest = 2;
inline constexpr int kElementTest = 8;
/// The lowest of four bits each: the cells that are hidden, and those left to the mask function. See
/// cells.cuh.
inline constexpr int kHiddenCells = 1 << 4;
inline constexpr int kFunctionCells = 1 << 8;
/// The bits from here up count from 1, and say where the function's answers lie; see FunctionSteps.
inline constexpr int kPackedStep = 1 << 12;

FOVEAL_DEVICE bool asks_function(int tests) { return (tests & 15 * kFunctionCells) != 0; }

/// One step of a main loop: the tile that it streams.
struct alignas(16) Step {
  int first_row;
  /// The query head. A block that owns keys takes every head of their GQA group.
  int head;
  /// The bits of its tests; 0 if no pair is hidden.
  int tests;
  /// Only Hopper's dK/dV kernel fills it in: the tile's record in the backward workspace, or its first panel
  /// of stored dS.
  int record = 0;
};

/// The tile is transposed when its rows are keys. Positions count from the sequence's start.
template <bool kTransposed>
struct TilePlace {
  /// The upper of this thread's two rows, and the tile's first column.
  int row;
  int column;

  [[nodiscard]] FOVEAL_DEVICE int first_row_of_warp() const { return row - row_in_warp(); }

  [[nodiscard]] FOVEAL_DEVICE int query(int half, int slot) const {
    return kTransposed ? column + column_of(slot) : row + 8 * half;
  }

  [[nodiscard]] FOVEAL_DEVICE int key(int half, int slot) const {
    return kTransposed ? row + 8 * half : column + column_of(slot);
  }

  /// query - key of an element, less that of element (0, 0). It is the same in every thread.
  FOVEAL_DEVICE static constexpr int distance_from_first(int half, int slot) {
    const int down_less_across = 8 * half - (slot / 2 * 8 + slot % 2);
    return kTransposed ? -down_less_across : down_less_across;
  }
};

}  // namespace foveal
