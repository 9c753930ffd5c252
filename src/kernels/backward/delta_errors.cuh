// Finds what delta lacks; see rules/delta_error.h.
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/tiles/query_rows.cuh"
#include "rules/delta_error.h"

namespace foveal {

/// A thread's share of the sums of its two rows.
class TileSums {
 public:
  template <int kColumns>
  FOVEAL_DEVICE void add(const Accumulator<kColumns>& tile) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      // A tile is summed apart, so that a long row's total takes few roundings.
      float of_tile = 0;
      FOVEAL_UNROLL
      for (int slot = 0; slot < tile.kSlots; ++slot) of_tile += tile(half, slot);
      sums_[half] += of_tile;
    }
  }

  /// All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float of_row(int half) const { return quad_sum(sums_[half]); }

 private:
  float sums_[2] = {};
};

/// For a query that exists, from its totals over all keys.
FOVEAL_DEVICE float delta_error(rules::RowTotals totals, const OneQueryTerms& terms,
                                const Attention& attention, const Rows& grad_lse,
                                const rules::Sequence& sequence, RowPlace place) {
  return rules::delta_error(totals, sink_probability(attention, place.head, terms), terms.delta,
                            grad_lse_of(grad_lse, sequence, place.head, place.query), terms.scaled_lse);
}

}  // namespace foveal
