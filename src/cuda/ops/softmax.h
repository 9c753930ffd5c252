// Chooses the kernel for a pass of the stand-alone softmax.
#pragma once

#include "core/ops/softmax.h"
#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

void plan_softmax(LaunchPlan& plan, const core::SoftmaxProblem& problem, const DeviceInfo& gpu);

}  // namespace foveal::cuda
