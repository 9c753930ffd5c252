// quantise on any GPU from compute capability 8.0 on.
#pragma once

#include "core/ops/quantise.h"
#include "cuda/plan/launch_plan.h"

namespace foveal::cuda {

void plan_quantise(LaunchPlan& plan, const core::QuantiseProblem& problem);

}  // namespace foveal::cuda
