// The kernel families, and the choice among them.
#pragma once

#include <memory>

#include "cuda/families/family.h"

namespace foveal::cuda {

/// Plans the pass on the first family of `backend` that serves the call. Throws if none does.
std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, Backend backend,
                                      const DeviceInfo& device);
std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, Backend backend,
                                      const DeviceInfo& device);

}  // namespace foveal::cuda
