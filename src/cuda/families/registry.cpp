#include "cuda/families/registry.h"

#include <array>
#include <type_traits>

#include "core/options.h"
#include "core/text.h"
#include "cuda/families/decode/family.h"
#include "cuda/families/evoformer/family.h"
#include "cuda/families/indexed/family.h"
#include "cuda/families/sm80/family.h"
#include "cuda/families/sm90/family.h"
#include "cuda/families/sm90/wide/family.h"

namespace foveal::cuda {
namespace {

/// Cheapest first: wherever two serve a call, the earlier is faster. What depends on lengths is settled later
/// and sequence by sequence; see forward_routing.h.
constexpr std::array kFamilies{&sm90::wide::kFamily, &indexed::kFamily, &evoformer::kFamily,
                               &sm90::kFamily,       &sm80::kFamily,    &decode::kFamily};

template <class Problem>
const char* find_obstacle(const Family& family, const Problem& problem) {
  const char* obstacle = family.obstacle != nullptr ? family.obstacle(problem) : nullptr;
  const bool asks_again =
      std::is_same_v<Problem, core::BackwardProblem> && family.backward_obstacle != nullptr;
  return obstacle == nullptr && asks_again ? family.backward_obstacle(problem) : obstacle;
}

template <class Problem>
std::unique_ptr<LaunchPlan> plan_pass(Family::Planner<Problem> Family::* pass, const Problem& problem,
                                      Backend backend, const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  for (const Family* family : kFamilies) {
    const bool in_backend = family->backend == backend || family->backend == Backend::automatic;
    if (!in_backend || family->*pass == nullptr || (family->is_for != nullptr && !family->is_for(problem)))
      continue;
    const Features lacking = problem.features - family->features;
    const char* obstacle = lacking == Features::none ? find_obstacle(*family, problem) : nullptr;
    if (lacking == Features::none && obstacle == nullptr) {
      (family->*pass)(*plan, problem, device);
      return plan;
    }
    plan->note([=] {
      const std::string reason =
          obstacle != nullptr ? obstacle : fmt::format("they do not take {}", core::names_of(lacking));
      return fmt::format("the {} kernels are not used, because {}", family->name, reason);
    });
  }
  core::refuse("no kernel of the {} back end serves this call: {}", backend, fmt::join(plan->notes(), "; "));
}

}  // namespace

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, Backend backend,
                                      const DeviceInfo& device) {
  return plan_pass(&Family::forward, problem, backend, device);
}

std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, Backend backend,
                                      const DeviceInfo& device) {
  return plan_pass(&Family::backward, problem, backend, device);
}

}  // namespace foveal::cuda
