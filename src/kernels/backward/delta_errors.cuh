// Finds what delta lacks in a thread's two rows; see rules/delta_error.h.
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/tiles/query_rows.cuh"
#include "rules/delta_error.h"

namespace foveal {

class DeltaErrors {
 public:
  /// P is before dropout, and dS before the score function's derivative.
  template <int kColumns>
  FOVEAL_DEVICE void add(Accumulator<kColumns>& p, const Accumulator<kColumns>& grad_scores) {
    // A tile is summed apart, so that a long row's totals take few roundings.
    rules::RowTotals of_tile[2];
    p.for_each([&](float weight, int half, int slot) {
      of_tile[half].weight += weight;
      of_tile[half].gradient += grad_scores(half, slot);
    });
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      totals_[half].weight += of_tile[half].weight;
      totals_[half].gradient += of_tile[half].gradient;
    }
  }

  /// Once all keys are added. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float of(int half, const OneQueryTerms& terms, const Attention& attention,
                                       const Rows& grad_lse, const rules::Sequence& sequence,
                                       RowPlace place) const {
    const rules::RowTotals totals{quad_sum(totals_[half].weight), quad_sum(totals_[half].gradient)};
    if (place.query >= sequence.queries.length) return 0;
    return rules::delta_error(totals, sink_probability(attention, place.head, terms), terms.delta,
                              grad_lse_of(grad_lse, sequence, place.head, place.query), terms.scaled_lse);
  }

 private:
  rules::RowTotals totals_[2];
};

}  // namespace foveal
