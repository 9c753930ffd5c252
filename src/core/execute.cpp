#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/index_check.h"
#include "core/plan.h"
#include "core/text.h"

namespace foveal::core {
namespace {

void check_resources(const Resources& resources, std::size_t needed_bytes) {
  if (resources.threads < 0) {
    refuse({"threads is ", resources.threads, ", but must be positive, or 0 for the default"});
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

/// Reading a GPU's index tensors costs a synchronisation, so there it is done only on request.
bool index_check_is_due(const Problem& problem) {
  if (!problem.sequences.ragged() && !problem.pages.given()) return false;
  if (problem.device.kind == DeviceKind::cpu) return true;
  const char* setting = std::getenv("FOVEAL_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

void check_and_run(const Problem& problem, Pass pass, const Plan& plan, const Resources& resources) {
  check_resources(resources, plan.workspace_bytes());
  if (index_check_is_due(problem)) check_indices(problem, pass, resources.stream);
  plan.run(resources);
}

}  // namespace

void execute(const ForwardProblem& problem, const Plan& plan, const Resources& resources) {
  check_and_run(problem, Pass::forward, plan, resources);
}

void execute(const BackwardProblem& problem, const Plan& plan, const Resources& resources) {
  check_and_run(problem, Pass::backward, plan, resources);
}

}  // namespace foveal::core
