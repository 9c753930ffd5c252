// merge on any GPU from compute capability 8.0 on.
#pragma once

#include "core/ops/merge.h"
#include "cuda/plan/launch_plan.h"

namespace foveal::cuda {

void plan_merge(LaunchPlan& plan, const core::MergeProblem& problem);

}  // namespace foveal::cuda
