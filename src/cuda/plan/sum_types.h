// The types of the sums in global memory that many blocks add to. Each addition rounds, which float32 results
// would show, so those get doubles. The sums of dQ are not among them, and are always float32.
#pragma once

#include "core/problem.h"
#include "cuda/plan/kernel_config.h"

namespace foveal::cuda {

/// Stands for double in the workspace. No caller's tensor is one, so DType lacks it.
inline constexpr DType kDouble = DType::int64;

/// Its name in a kernel.
inline std::string_view sum_type(DType dtype) { return dtype == kDouble ? "double" : device_type(dtype); }

/// As the kernels' AtomicSum.
inline DType atomic_sum_dtype(const core::Problem& problem) {
  return problem.q.dtype == DType::float32 ? kDouble : DType::float32;
}

/// A bias's sums may be as large as the scores, so they are doubles only where each has many terms.
inline DType bias_sum_dtype(const core::Problem& problem, const rules::BroadcastShape& sums) {
  const rules::Sequences& sequences = problem.sequences;
  const i64 rows = i64{sequences.batch_size} * problem.query_heads * sequences.queries.most_rows();
  return problem.is_long_sum(rows / (sums.size() / sums.keys)) ? kDouble : DType::float32;
}

}  // namespace foveal::cuda
