// A user's function at a thread's pairs of a tile.
#pragma once

#include "kernels/functions/operations.cuh"
#include "kernels/scores/attention.h"
#include "kernels/tiles/query_rows.cuh"

namespace foveal {

/// The function for this thread's rows `row` and `row + 8`. Making it works out all that reads only b and h.
template <class Function, bool kPacksHeads, bool kTransposed>
class TileFunction {
 public:
  FOVEAL_DEVICE TileFunction(const Attention& attention, const rules::Sequence& sequence, int head, int row)
      : TileFunction(attention.captures, sequence.batch, place_of(attention, head, row),
                     place_of(attention, head, row + 8)) {}

  /// For an element of the tile that begins at `first_column`. A score function also takes its score.
  template <class... Score>
  FOVEAL_DEVICE auto operator()(int first_column, int half, int slot, Score... score) const {
    const int own_column = first_column + 2 * lane_in_quad();
    const int across = (slot >> 1) * 8 + (slot & 1);
    const int column = own_column + across;
    const int row = rows_[half];
    __builtin_assume(row >= 0), __builtin_assume(column >= 0);
    const int ahead =
        kPacksHeads ? (own_column - row) + across : (own_column - rows_[0]) + (across - 8 * half);
    const Pair pair = kTransposed ? Pair{column, row, -ahead} : Pair{row, column, ahead};
    return (half == 0 ? upper_ : lower_).evaluate(pair, score...);
  }

 private:
  FOVEAL_DEVICE static RowPlace place_of(const Attention& attention, int head, int row) {
    return kPacksHeads ? RowPlace::packed(row, head, attention.packed_heads) : RowPlace{row, head};
  }

  FOVEAL_DEVICE TileFunction(const Captures& captures, int batch, RowPlace upper, RowPlace lower)
      : upper_{captures, batch, upper.head},
        lower_(kPacksHeads ? Function{captures, batch, lower.head} : upper_),
        rows_{upper.query, lower.query} {}

  Function upper_;
  Function lower_;
  int rows_[2];
};

/// Calls visit(element of `first`, element of `second`, half, slot), with the lower row first in every eight
/// columns. A long function gets a rolled loop, through which the tiles rotate, since registers have no
/// index.
template <class Function, int kColumns, class Visit>
FOVEAL_DEVICE void for_each_pair(Accumulator<kColumns>& first, Accumulator<kColumns>& second, Visit visit) {
  const auto visit_group = [&](int place, int group) {
    FOVEAL_UNROLL
    for (int n = 0; n < 4; ++n) {
      const int i = n ^ 2;
      visit(first.values[4 * place + i], second.values[4 * place + i], i / 2, 2 * group + i % 2);
    }
  };
  const auto rotate = [](Accumulator<kColumns>& tile) {
    const Accumulator<kColumns> before = tile;
    FOVEAL_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) tile.values[i] = before.values[(i + 4) % (kColumns / 2)];
  };
  if constexpr (Function::kLong) {
    FOVEAL_NO_UNROLL
    for (int group = 0; group < kColumns / 8; ++group) visit_group(0, group), rotate(first), rotate(second);
  } else {
    FOVEAL_UNROLL
    for (int group = 0; group < kColumns / 8; ++group) visit_group(group, group);
  }
}

}  // namespace foveal
