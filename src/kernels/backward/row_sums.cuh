// What a dQ kernel sums along each row, for the kernels that follow it.
//
// With Config::kSumsRows, that is the sum of dS, which is the gradient of a bias that is the same for all
// keys. Only beside a sink or a score function is it needed; see passes/row_gradient.cuh.
//
// With Config::kCorrectsDelta, it finds delta's error and mends the workspace. dQ itself keeps that error,
// as it does without a score function.
#pragma once

#include "kernels/backward/delta_errors.cuh"

namespace foveal {

template <class Config>
class RowSums {
 public:
  /// Takes dS back through the score function, and sums what is wanted on the way. All lanes take part.
  template <class Rules, int kColumns>
  FOVEAL_DEVICE void differentiate_function(const Rules& rules, Accumulator<kColumns>& grad_scores,
                                            Accumulator<kColumns>& p, const CapturedSums& captured) {
    if constexpr (Config::kCorrectsDelta) errors_.add(p, grad_scores);
    rules.differentiate_function(grad_scores, captured);
    if constexpr (Config::kSumsRows) add(sums_, grad_scores);
    if constexpr (Config::kSumsRows && Config::kCorrectsDelta) {
      Accumulator<kColumns> slopes = p;
      rules.differentiate_function(slopes, captured);
      add(slopes_, slopes);
    }
  }

  /// This thread's rows are `row` and `row + 8`. All lanes take part.
  FOVEAL_DEVICE void store(const Attention& attention, const BackwardWorkspace& workspace,
                           const Rows& grad_lse, const rules::Sequence& sequence, int head, int row) const {
    if constexpr (Config::kSumsRows || Config::kCorrectsDelta) {
      // Another lane may have written them.
      ptx::sync_warp();
      const RowTerms<kQueries> terms(attention, workspace, sequence, head, row);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int query = row + 8 * half;
        const float error = Config::kCorrectsDelta ? errors_.of(half, terms.of(half), attention, grad_lse,
                                                                sequence, {query, head})
                                                   : 0;
        // Each dS has P * f' * error too much.
        const float sum = quad_sum(sums_[half] - error * slopes_[half]);
        ptx::sync_warp();
        if (lane_in_quad() != 0 || query >= sequence.queries.length) continue;
        if constexpr (Config::kSumsRows) workspace.row_sum<kQueries>(attention, sequence, head, query) = sum;
        if constexpr (Config::kCorrectsDelta)
          workspace.delta<kQueries>(attention, sequence, head, query) += error;
      }
    }
  }

 private:
  static constexpr int kQueries = Config::kTermsQueries;

  template <int kColumns>
  FOVEAL_DEVICE static void add(float (&sums)[2], Accumulator<kColumns>& tile) {
    float of_tile[2] = {};
    tile.for_each([&](float value, int half, int /*slot*/) { of_tile[half] += value; });
    sums[0] += of_tile[0], sums[1] += of_tile[1];
  }

  float sums_[2] = {};
  /// Of P * f', where f is the score function.
  float slopes_[2] = {};
  DeltaErrors errors_;
};

}  // namespace foveal
