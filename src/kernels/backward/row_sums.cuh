// What a dQ kernel sums along each row, for the kernels that follow it.
//
// With Config::kSumsRows, that is the sum of dS, which is the gradient of a bias that is the same for all
// keys. Only beside a sink or a score function is it needed; see passes/row_gradient.cuh.
//
// With Config::kCorrectsDelta, it finds delta's error and mends the workspace. That launch's own dQ keeps
// the error, as it does without a score function.
#pragma once

#include "kernels/backward/delta_errors.cuh"
#include "kernels/schedule/work.h"

namespace foveal {

/// Puts what follows from a whole row's sums into the workspace.
template <class Config>
FOVEAL_DEVICE void finish_row_sums(const OneRowSums& sums, const Attention& attention,
                                   const BackwardWorkspace& workspace, const Rows& grad_lse,
                                   const rules::Sequence& sequence, RowPlace place) {
  constexpr int kQueries = Config::kTermsQueries;
  const auto [query, head] = place;
  float error = 0;
  if constexpr (Config::kCorrectsDelta) {
    const int record = BackwardWorkspace::record<kQueries>(attention, sequence, head, query);
    error = delta_error({sums.p, sums.grad_s}, workspace.query_terms<kQueries>(record).of(query % kQueries),
                        attention, grad_lse, sequence, place);
    workspace.delta<kQueries>(attention, sequence, head, query) += error;
  }
  // Each dS has P * error too much.
  if constexpr (Config::kSumsRows)
    workspace.row_sum<kQueries>(attention, sequence, head, query) =
        sums.sloped_grad_s - error * sums.sloped_p;
}

template <class Config>
class RowSums {
 public:
  /// Takes dS back through the score function, and sums what is wanted on the way. All lanes take part.
  template <class Rules, int kColumns>
  FOVEAL_DEVICE void differentiate_function(const Rules& rules, Accumulator<kColumns>& grad_scores,
                                            const Accumulator<kColumns>& p, const CapturedSums& captured) {
    if constexpr (Config::kCorrectsDelta) p_.add(p), grad_s_.add(grad_scores);
    rules.differentiate_function(grad_scores, captured);
    if constexpr (Config::kSumsRows) sloped_grad_s_.add(grad_scores);
    if constexpr (Config::kSumsRows && Config::kCorrectsDelta) {
      Accumulator<kColumns> sloped = p;
      rules.differentiate_function(sloped, captured);
      sloped_p_.add(sloped);
    }
  }

  /// This thread's rows are `row` and `row + 8` of the tile. A part of a split tile leaves its sums to
  /// passes/merge_row_sums.cuh. All lanes take part.
  FOVEAL_DEVICE void store(const Attention& attention, const BackwardWorkspace& workspace,
                           const Rows& grad_lse, const Work& work, int row) const {
    if constexpr (Config::kSumsRows || Config::kCorrectsDelta) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half, row += 8) {
        const OneRowSums sums{p_.of_row(half), grad_s_.of_row(half), sloped_p_.of_row(half),
                              sloped_grad_s_.of_row(half)};
        const RowPlace place{work.first_row + row, work.head};
        if (lane_in_quad() != 0 || place.query >= work.sequence.queries.length) continue;
        if (work.part.count > 1) {
          workspace.partial_row_sums[work.part.number * Config::kTileQueries + row] = sums;
        } else {
          finish_row_sums<Config>(sums, attention, workspace, grad_lse, work.sequence, place);
        }
      }
    }
  }

 private:
  /// As in OneRowSums.
  TileSums p_, grad_s_, sloped_p_, sloped_grad_s_;
};

}  // namespace foveal
