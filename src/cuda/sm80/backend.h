// The back end for every GPU from Ampere on.
#pragma once

#include <memory>

#include "core/problem.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"

namespace foveal::cuda::sm80 {

/// Planning touches neither the driver nor any tensor, so `device` need not be present.
std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, const DeviceInfo& device);
std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda::sm80
