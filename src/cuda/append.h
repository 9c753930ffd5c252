// append_kv on any GPU from compute capability 8.0 on.
#pragma once

#include "core/append.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"

namespace foveal::cuda {

void plan_append(LaunchPlan& plan, const core::AppendProblem& problem, const DeviceInfo& gpu);

}  // namespace foveal::cuda
