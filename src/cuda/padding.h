// Adds the kernel that writes the results for padding rows, if the layout can have any.
#pragma once

#include "cuda/scheduling.h"
#include "cuda/staging.h"

namespace foveal::cuda {

/// `schedule` tells whether sequences overlap, in which case every row becomes NaN.
void fill_query_padding(LaunchPlan& plan, const core::Problem& problem, const PlannedSchedule& schedule,
                        const DeviceTensor& values, const Rows& lse = {}, const Rows& stats = {});

void fill_key_padding(LaunchPlan& plan, const core::Problem& problem, const PlannedSchedule& schedule,
                      const DeviceTensor& grad_k, const DeviceTensor& grad_v);

}  // namespace foveal::cuda
