#include "cpu/ops/softmax.h"

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

/// A key costs about as much as this many vectorised multiplications.
constexpr double kKeyCost = 32;
constexpr i64 kTaskKeys = 1 << 14;

SoftmaxKernel chosen_kernel() {
  [[maybe_unused]] const Kernels* const chosen = &chosen_kernels();
#ifdef __x86_64__
  if (chosen == &kAvx512Kernels) return kAvx512Softmax;
  if (chosen == &kAvx2Kernels) return kAvx2Softmax;
#endif
  return kBaselineSoftmax;
}

}  // namespace

void softmax(const core::SoftmaxProblem& problem, const Resources& resources) {
  const SoftmaxKernel kernel = chosen_kernel();
  const i64 task_rows = ceil_div<i64>(kTaskKeys, problem.keys);
  const double task_cost = kKeyCost * static_cast<double>(task_rows * problem.keys);
  parallel_for(ceil_div(problem.rows, task_rows), task_cost, thread_count(resources), [&](i64 task) {
    kernel(problem, task * task_rows, std::min((task + 1) * task_rows, problem.rows));
  });
}

}  // namespace foveal::cpu
