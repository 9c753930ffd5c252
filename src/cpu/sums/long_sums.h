// Which sums need more than fp32.
#pragma once

#include "core/problem.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// Adding that many terms one after another loses more than the tree that PyTorch sums them in. Only results
/// in fp32 are fine enough to show it.
inline bool is_long_sum(const core::Problem& problem, i64 terms) {
  constexpr i64 kMostPlainTerms = 32;
  return problem.q.dtype == DType::float32 && terms > kMostPlainTerms;
}

}  // namespace foveal::cpu
