// Chooses the kernel for a pass of the stand-alone softmax.
#pragma once

#include "core/softmax_problem.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"

namespace foveal::cuda {

void plan_softmax(LaunchPlan& plan, const core::SoftmaxProblem& problem, const DeviceInfo& gpu);

}  // namespace foveal::cuda
