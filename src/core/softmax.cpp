#include "foveal/softmax.h"

#include "core/backends.h"
#include "core/plan.h"
#include "core/softmax_problem.h"
#include "cpu/softmax.h"
#include "cuda/softmax.h"

namespace foveal {

void core::execute(const SoftmaxProblem& problem, const Resources& resources) {
  check_resources(resources, 0);
  if (problem.rows == 0) return;
  if (problem.device.kind == DeviceKind::cpu) return cpu::softmax(problem, resources);
  cuda::LaunchPlan plan(problem.device.index);
  cuda::plan_softmax(plan, problem, usable_gpu(problem.backward ? "out" : "x", problem.device));
  plan.run(resources);
}

void scaled_masked_softmax(const SoftmaxForwardTensors& tensors, const SoftmaxOptions& options,
                           const Resources& resources) {
  core::execute(core::make_problem(tensors, options), resources);
}

void scaled_masked_softmax_backward(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options,
                                    const Resources& resources) {
  core::execute(core::make_problem(tensors, options), resources);
}

}  // namespace foveal
