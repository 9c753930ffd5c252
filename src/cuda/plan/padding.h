// Adds the kernel that writes the results for padding rows, and NaN where index values are at fault.
#pragma once

#include "cuda/plan/staging.h"

namespace foveal::cuda {

/// `state` is null, or a ScheduleState that tells whether sequences overlap, in which case every row becomes
/// NaN.
void fill_query_padding(LaunchPlan& plan, const core::Problem& problem, Address state,
                        const DeviceTensor& values, const Rows& lse = {}, const Rows& stats = {});

void fill_key_padding(LaunchPlan& plan, const core::Problem& problem, Address state,
                      const DeviceTensor& grad_k, const DeviceTensor& grad_v);

}  // namespace foveal::cuda
