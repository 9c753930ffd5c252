// delta = dO . O has the rounding error of O, which is common to all of a row's dS. A tensor that a score
// function shares among a row's keys collects it in full, while the true terms cancel. So the backward first
// finds that error, in a pass of its own over the keys.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace foveal::cpu {

inline bool corrects_delta(const core::BackwardProblem& problem) {
  return problem.has(Features::score_function) && problem.q.dtype != DType::float32 &&
         (problem.learns_captured() || problem.grad_bias[0].given || problem.grad_bias[1].given);
}

/// One row's sums over the keys.
struct RowTotals {
  /// Of P, before dropout.
  float weight;
  /// Of dS.
  float gradient;
};

/// What delta lacks. With the true one, the row's dS and the sink's -P_sink * delta add up to dLSE. That does
/// not hold if the LSE also covers keys outside this call, as in a ring, which the weights show.
inline float delta_error(RowTotals totals, float sink_weight, float delta, float grad_lse) {
  const bool has_all_keys = std::abs(totals.weight + sink_weight - 1) < 0x1p-16F;
  return has_all_keys ? totals.gradient - sink_weight * delta - grad_lse : 0;
}

}  // namespace foveal::cpu
