// Plans the partial sums of key tiles that are split among several blocks, and their merging.
#pragma once

#include "cuda/scheduling.h"
#include "cuda/staging.h"

namespace foveal::cuda {

/// fp32 room for every part that the schedule can make of `result`'s tiles; of width 0 if it makes none.
DeviceTensor reserve_partial(LaunchPlan& plan, const PlannedSchedule& schedule, const DeviceTensor& result);

/// A pair with a partial of width 0 is passed over.
void merge_parts(LaunchPlan& plan, const rules::Sequences& sequences, const PlannedSchedule& schedule,
                 const std::array<DeviceTensor, 2>& partials, const std::array<DeviceTensor, 2>& results);

}  // namespace foveal::cuda
