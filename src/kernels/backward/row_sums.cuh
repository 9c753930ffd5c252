// The sum of dS along each row, which is the gradient of a bias that is the same for all keys. Only beside a
// sink or a score function is it added up; see passes/row_gradient.cuh.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// For a thread of a dQ kernel. It does nothing unless Config::kSumsRows.
template <class Config>
class RowSums {
 public:
  template <int kColumns>
  FOVEAL_DEVICE void add(Accumulator<kColumns>& grad_scores) {
    if constexpr (Config::kSumsRows)
      grad_scores.for_each([&](float value, int half, int /*slot*/) { sums_[half] += value; });
  }

  /// This thread's rows are `row` and `row + 8`. All lanes take part.
  FOVEAL_DEVICE void store(const Attention& attention, const BackwardWorkspace& workspace,
                           const rules::Sequence& sequence, int head, int row) const {
    if constexpr (Config::kSumsRows) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float sum = quad_sum(sums_[half]);
        if (lane_in_quad() == 0 && row + 8 * half < sequence.queries.length)
          workspace.row_sum<Config::kTermsQueries>(attention, sequence, head, row + 8 * half) = sum;
      }
    }
  }

 private:
  float sums_[2] = {};
};

}  // namespace foveal
