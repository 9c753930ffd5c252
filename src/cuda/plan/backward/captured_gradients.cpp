#include "cuda/plan/backward/captured_gradients.h"

#include "cuda/plan/pass_launch.h"
#include "cuda/plan/sum_types.h"
#include "rules/exact_sum.h"

namespace foveal::cuda {

PlannedCapturedSums::PlannedCapturedSums(LaunchPlan& plan, const core::BackwardProblem& problem) {
  const std::size_t sum_bytes = problem.has(Features::deterministic)
                                    ? sizeof(rules::ExactSum)
                                    : core::size_of(atomic_sum_dtype(problem));
  std::size_t bytes = 0;
  for (std::size_t tensor = 0; tensor < problem.grad_captured.size(); ++tensor) {
    const std::optional<MutableTensorView>& gradient = problem.grad_captured[tensor];
    if (!gradient) continue;
    learned_ |= 1 << tensor;
    offsets_[tensor] = bytes;
    bytes += core::element_count(*gradient) * sum_bytes;
  }
  if (learned_ != 0) sums_ = reserve_zeros(plan, bytes);
}

CapturedSums PlannedCapturedSums::in(void* workspace) const {
  CapturedSums sums;
  for (std::size_t tensor = 0; tensor < offsets_.size(); ++tensor)
    sums.of_tensors[tensor] = sums_.in<std::byte>(workspace) + offsets_[tensor];
  return sums;
}

void PlannedCapturedSums::finish(LaunchPlan& plan, const core::BackwardProblem& problem,
                                 Address state) const {
  constexpr KernelTemplate kFinish{"foveal_finish_captured", "kernels/passes/finish_captured.cuh",
                                   "passes::FinishCaptured"};
  for (std::size_t tensor = 0; tensor < problem.grad_captured.size(); ++tensor) {
    const std::optional<MutableTensorView>& gradient = problem.grad_captured[tensor];
    if (!gradient) continue;
    const i64 count = core::element_count(*gradient);
    launch_pass(plan, kFinish,
                KernelConfig()
                    .type("Result", gradient->dtype)
                    .type("Sum", sum_type(atomic_sum_dtype(problem)))
                    .flag("kExactSums", problem.has(Features::deterministic)),
                blocks_for(count), [*this, tensor, count, state, to = gradient->data](void* workspace) {
                  return passes::FinishCapturedParams{in(workspace).of_tensors[tensor], to, count,
                                                      state.in<ScheduleState>(workspace)};
                });
  }
}

}  // namespace foveal::cuda
