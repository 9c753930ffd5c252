// What block masks and the mask function do to a tile.
#pragma once

#include "kernels/scores/cells.cuh"
#include "kernels/scores/tile_function.cuh"
#include "kernels/scores/visible_slots.cuh"

namespace foveal {

/// Looks up each block that a tile of these queries and keys meets.
FOVEAL_DEVICE BlockCells read_cells(const rules::BlockClasses& classes, const rules::Sequence& sequence,
                                    int head, Interval queries, Interval keys) {
  if (classes.data == nullptr) return BlockCells::of(cells_of(queries, keys), false);
  const auto next_part = [](Interval part, const Divisor& block, int end) {
    return Interval{part.end, lesser((part.end / block + 1) * block, end)};
  };
  BlockCells cells;
  FOVEAL_NO_UNROLL
  for (Interval rows{0, queries.begin}; rows.end < queries.end;) {
    rows = next_part(rows, classes.grid.queries, queries.end);
    FOVEAL_NO_UNROLL
    for (Interval columns{0, keys.begin}; columns.end < keys.end;) {
      columns = next_part(columns, classes.grid.keys, keys.end);
      const rules::TileClass found = classes.of(sequence, head, rows.begin, columns.begin);
      if (found != rules::TileClass::hidden)
        cells.bits |= BlockCells::of(cells_of(rows, columns), found == rules::TileClass::whole).bits;
    }
  }
  return cells;
}

/// For a thread's part of one step.
template <class Config, int kColumns, bool kTransposed>
class BlockTests {
 public:
  FOVEAL_DEVICE BlockTests(const Attention& attention, const rules::Sequence& sequence, int head,
                           TilePlace<kTransposed> place, int tests)
      : attention_(attention), sequence_(sequence), head_(head), place_(place), tests_(tests) {}

  [[nodiscard]] FOVEAL_DEVICE VisibleSlots visible() const {
    VisibleSlots slots = outside(kHiddenCells);
    if constexpr (Config::MaskFunction::kGiven) {
      if (Config::kPacksFunction && tests_ >= kPackedStep) {
        slots &= packed().read();
      } else if (asks_function(tests_)) {
        slots &= evaluate();
      }
    }
    return slots;
  }

  /// Leaves the function's answers for all the heads that will take this step.
  FOVEAL_DEVICE void pack() const { packed().write(evaluate()); }

 private:
  [[nodiscard]] FOVEAL_DEVICE PackedSlots<Config> packed() const {
    return {attention_.mask_tables.function_steps.slots, tests_ / kPackedStep - 1,
            static_cast<u32>(place_.row)};
  }

  /// The slots that are not in the set of cells that begins at that bit of the tests.
  [[nodiscard]] FOVEAL_DEVICE VisibleSlots outside(u32 lowest_bit) const {
    VisibleSlots slots;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = place_.row + 8 * half;
      slots.rows[half] = ~slots_in_cells<kColumns, kTransposed>(
          tests_ / lowest_bit % 16, Config::kPacksHeads ? row / attention_.packed_heads : row, place_.column);
    }
    return slots;
  }

  [[nodiscard]] FOVEAL_DEVICE VisibleSlots evaluate() const {
    using Function = typename Config::MaskFunction;
    constexpr int kSlots = Accumulator<kColumns>::kSlots;
    // A kernel that seldom comes here spends few registers on it.
    constexpr int kAtOnce = Function::kLong ? 1 : Config::kPacksFunction && Config::kOwnsKeys ? 2 : kSlots;
    const TileFunction<Function, Config::kPacksHeads, kTransposed> function(attention_, sequence_, head_,
                                                                            place_.row);
    VisibleSlots slots = outside(kFunctionCells);
#pragma unroll kAtOnce
    for (int slot = 0; slot < kSlots; ++slot) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::set_bits_if(function(place_.column, half, slot), slots.rows[half], 1U << slot);
    }
    return slots;
  }

  const Attention& attention_;
  const rules::Sequence& sequence_;
  int head_;
  TilePlace<kTransposed> place_;
  int tests_;
};

}  // namespace foveal
