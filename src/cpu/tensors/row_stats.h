// Writes a query's LSE and stats.
#pragma once

#include <cmath>

#include "core/problem.h"
#include "cpu/tensors/head_rows.h"
#include "rules/sequences.h"

namespace foveal::cpu {

/// `total` is the sum of exp(score - largest).
inline void store_row_stats(const core::ForwardProblem& problem, const rules::Sequence& sequence, int head,
                            int query, float largest, float total) {
  const OutputHead lse = query_rows(problem.lse, sequence, head);
  const OutputHead stats = query_rows(problem.stats, sequence, head);
  if (!lse.given() && !stats.given()) return;
  const float log_total = total == 0 ? 0 : std::log(total);
  if (lse.given()) *lse.at<float>(query) = largest + log_total;
  if (stats.given()) {
    *stats.at<float>(query, 0) = largest;
    *stats.at<float>(query, 1) = log_total;
  }
}

}  // namespace foveal::cpu
