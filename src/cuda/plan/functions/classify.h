// Plans the kernel that classifies the blocks of a mask function.
#pragma once

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"

namespace foveal::cuda {

/// `data` takes the place of `classes.data`.
void classify_function(LaunchPlan& plan, const core::Problem& problem, const rules::BlockClasses& classes,
                       Address data);

}  // namespace foveal::cuda
