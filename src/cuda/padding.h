// Adds the kernel that writes the results for padding rows, if the layout can have any.
#pragma once

#include "cuda/scheduling.h"
#include "cuda/staging.h"

namespace foveal::cuda {

void fill_query_padding(LaunchPlan& plan, const core::Problem& problem, const DeviceTensor& values,
                        const Rows& lse = {}, const Rows& stats = {});

/// `schedule` is one that owns the keys; it knows whether sequences overlap.
void fill_key_padding(LaunchPlan& plan, const rules::Sequences& sequences, const DeviceTensor& grad_k,
                      const DeviceTensor& grad_v, const PlannedSchedule& schedule);

}  // namespace foveal::cuda
