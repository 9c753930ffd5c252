// A kernel family: kernels that compute attention in one way, and the calls that they serve.
#pragma once

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

struct Family {
  /// Adds one pass to a plan. Planning touches neither the driver nor any tensor, so `device` need not be
  /// present.
  template <class Problem>
  using Planner = void (*)(LaunchPlan& plan, const Problem& problem, const DeviceInfo& device);

  /// For people.
  const char* name;
  /// The back end that it is part of; `automatic` if it is part of all.
  Backend backend = Backend::automatic;
  /// What it applies. A call with any other feature goes to another family.
  Features features = Features::none;
  /// Whether it is made for such a call; null if for all. Other calls pass it by without a word.
  bool (*is_for)(const core::Problem& problem) = nullptr;
  /// Why it cannot serve a call whose features it has, or null.
  const char* (*obstacle)(const core::Problem& problem) = nullptr;
  /// The same for its backward alone. The next family's must then serve after this one's forward.
  const char* (*backward_obstacle)(const core::Problem& problem) = nullptr;
  Planner<core::ForwardProblem> forward = nullptr;
  /// Null if it has none.
  Planner<core::BackwardProblem> backward = nullptr;
};

}  // namespace foveal::cuda
