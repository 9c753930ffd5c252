// The entry points of the two operations that are one small kernel on any GPU.
#include "core/append.h"
#include "core/backends.h"
#include "core/index_check.h"
#include "core/merge.h"
#include "core/plan.h"
#include "cpu/append.h"
#include "cpu/merge.h"
#include "cuda/append.h"
#include "cuda/merge.h"

namespace foveal {

void core::execute(const AppendProblem& problem, const Resources& resources) {
  check_resources(resources, 0);
  if (indices_are_checked(problem.device)) check_indices(problem, resources.stream);
  if (problem.device.kind == DeviceKind::cpu) return cpu::append_kv(problem, resources);
  cuda::LaunchPlan plan(problem.device.index);
  cuda::plan_append(plan, problem, core::usable_gpu("k_cache", problem.device));
  plan.run(resources);
}

void append_kv(const AppendTensors& tensors, const AppendOptions& options, const Resources& resources) {
  core::execute(core::make_problem(tensors, options), resources);
}

void merge(std::span<const MergePart> parts, const MutableTensorView& out, const MutableTensorView& lse,
           const Resources& resources) {
  const core::MergeProblem problem = core::make_problem(parts, out, lse);
  core::check_resources(resources, 0);
  if (problem.device.kind == DeviceKind::cpu) return cpu::merge(problem, resources);
  cuda::LaunchPlan plan(core::usable_gpu("outs[0]", problem.device).index);
  cuda::plan_merge(plan, problem);
  plan.run(resources);
}

}  // namespace foveal
