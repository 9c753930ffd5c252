#include <cstdint>

#include "core/index_check.h"
#include "core/plan.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_and_run(const Problem& problem, Pass pass, const Plan& plan, const Resources& resources) {
  check_resources(resources, plan.workspace_bytes());
  const bool has_indices = problem.sequences.ragged() || problem.pages.given();
  if (has_indices && indices_are_checked(problem.device)) check_indices(problem, pass, resources.stream);
  plan.run(resources);
}

}  // namespace

void check_resources(const Resources& resources, std::size_t needed_bytes) {
  // OpenMP ends the process if it cannot start them.
  constexpr int kMostThreads = 4096;
  if (resources.threads < 0 || resources.threads > kMostThreads) {
    refuse({"threads is ", resources.threads, ", but must be from 1 to ", kMostThreads,
            ", or 0 for the default"});
  }
  if (needed_bytes == 0) return;
  const std::size_t given_bytes = resources.workspace == nullptr ? 0 : resources.workspace_bytes;
  if (given_bytes < needed_bytes) {
    refuse({"workspace has ", given_bytes, " bytes, but this call needs ", needed_bytes});
  }
  if (const auto excess = reinterpret_cast<std::uintptr_t>(resources.workspace) % kWorkspaceAlignment) {
    refuse({"workspace starts ", excess, " bytes past a multiple of ", kWorkspaceAlignment,
            ", but must be aligned to one"});
  }
}

void execute(const ForwardProblem& problem, const Plan& plan, const Resources& resources) {
  check_and_run(problem, Pass::forward, plan, resources);
}

void execute(const BackwardProblem& problem, const Plan& plan, const Resources& resources) {
  check_and_run(problem, Pass::backward, plan, resources);
}

}  // namespace foveal::core
