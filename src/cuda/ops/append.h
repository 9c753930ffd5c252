// append_kv on any GPU from compute capability 8.0 on.
#pragma once

#include "core/ops/append.h"
#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

void plan_append(LaunchPlan& plan, const core::AppendProblem& problem, const DeviceInfo& gpu);

}  // namespace foveal::cuda
