#include "api/execute.h"

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "api/backends.h"
#include "api/host_copies.h"
#include "core/checks/indices.h"
#include "core/text.h"
#include "cpu/masks/classify_function.h"
#include "cpu/ops/append.h"
#include "cpu/ops/merge.h"
#include "cpu/ops/quantise.h"
#include "cpu/ops/softmax.h"
#include "cpu/threads/parallel.h"
#include "cuda/ops/append.h"
#include "cuda/ops/merge.h"
#include "cuda/ops/quantise.h"
#include "cuda/ops/softmax.h"
#include "cuda/plan/functions/classify.h"

namespace foveal::api {
namespace {

using core::refuse;

void check_resources(const Resources& resources, std::size_t needed_bytes = 0) {
  // OpenMP ends the process if it cannot start them.
  constexpr int kMostThreads = 4096;
  if (resources.threads < 0 || resources.threads > kMostThreads) {
    refuse("threads is {}, but must be from 1 to {}, or 0 for the default", resources.threads, kMostThreads);
  }
  if (needed_bytes == 0) return;
  const std::size_t given_bytes = resources.workspace == nullptr ? 0 : resources.workspace_bytes;
  if (given_bytes < needed_bytes) {
    refuse("workspace has {} bytes, but this call needs {}", given_bytes, needed_bytes);
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(resources.workspace) % kWorkspaceAlignment) {
    refuse("workspace starts {} bytes past a multiple of {}, but must be aligned to one", excess,
           kWorkspaceAlignment);
  }
}

/// Reading a GPU's index tensors costs a synchronisation, so that is done only on request.
bool checks_gpu_indices() {
  const char* setting = std::getenv("FOVEAL_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

void check_sequences(const core::Problem& problem, core::Pass pass, const Resources& resources) {
  if (!problem.has(Features::ragged | Features::pages | Features::key_indices)) return;
  if (problem.device.kind == DeviceKind::cpu) {
    core::check_indices(problem, pass);
  } else if (checks_gpu_indices()) {
    core::check_indices(HostCopies(problem.device.index, resources.stream).of(problem), pass);
  }
}

void check_and_run(const core::Problem& problem, core::Pass pass, const core::Plan& plan,
                   const Resources& resources) {
  check_resources(resources, plan.workspace_bytes());
  check_sequences(problem, pass, resources);
  plan.run(resources);
}

}  // namespace

void execute(const core::ForwardProblem& problem, const core::Plan& plan, const Resources& resources) {
  check_and_run(problem, core::Pass::forward, plan, resources);
}

void execute(const core::BackwardProblem& problem, const core::Plan& plan, const Resources& resources) {
  check_and_run(problem, core::Pass::backward, plan, resources);
}

void execute(const core::AppendProblem& problem, const Resources& resources) {
  check_resources(resources);
  if (problem.device.kind == DeviceKind::cpu) {
    core::check_indices(problem.tokens);
    return cpu::append_kv(problem, resources);
  }
  if (checks_gpu_indices())
    core::check_indices(HostCopies(problem.device.index, resources.stream).of(problem.tokens));
  cuda::LaunchPlan plan(problem.device.index);
  cuda::plan_append(plan, problem, usable_gpu("k_cache", problem.device));
  plan.run(resources);
}

void execute(const core::ClassifyProblem& problem, const Resources& resources) {
  check_resources(resources);
  if (problem.device.kind == DeviceKind::cpu)
    return cpu::classify_function(problem, problem.classes, cpu::thread_count(resources));
  cuda::LaunchPlan plan(usable_gpu("classes", problem.device).index);
  cuda::classify_function(plan, problem, problem.classes, {.pointer = problem.classes.data});
  plan.run(resources);
}

void execute(const core::MergeProblem& problem, const Resources& resources) {
  check_resources(resources);
  if (problem.device.kind == DeviceKind::cpu) return cpu::merge(problem, resources);
  cuda::LaunchPlan plan(usable_gpu("outs[0]", problem.device).index);
  cuda::plan_merge(plan, problem);
  plan.run(resources);
}

QuantisePlan::QuantisePlan(const core::QuantiseProblem& problem) : problem_(problem) {
  if (problem.device.kind == DeviceKind::cpu) return;
  auto plan = std::make_unique<cuda::LaunchPlan>(problem.device.index);
  cuda::plan_quantise(*plan, problem_);
  on_gpu_ = std::move(plan);
}

void QuantisePlan::execute(const Resources& resources) const {
  if (on_gpu_) {
    usable_gpu("q", problem_.device);
    return check_and_run(problem_, core::Pass::quantise, *on_gpu_, resources);
  }
  check_resources(resources);
  check_sequences(problem_, core::Pass::quantise, resources);
  cpu::quantise(problem_, resources);
}

void execute(const core::SoftmaxProblem& problem, const Resources& resources) {
  check_resources(resources);
  if (problem.rows == 0) return;
  if (problem.device.kind == DeviceKind::cpu) return cpu::softmax(problem, resources);
  cuda::LaunchPlan plan(problem.device.index);
  cuda::plan_softmax(plan, problem, usable_gpu(problem.backward ? "out" : "x", problem.device));
  plan.run(resources);
}

}  // namespace foveal::api
