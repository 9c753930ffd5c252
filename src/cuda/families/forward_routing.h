// Divides the sequences of a forward call between a family's tile kernel and the decode kernel.
#pragma once

#include "cuda/plan/staging.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

/// A family's kernel for sequences with many queries.
struct ForwardKernel {
  Reader reader = Reader::threads;
  /// Whether it keeps up with memory even when its tiles are half empty.
  bool outruns_memory = false;
  /// `q` and `out` have been staged. Returns the schedule's state. If this is null, the decode kernel takes
  /// those sequences too, with its tallest tiles.
  Address (*launch)(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                    const DeviceTensor& q, const DeviceTensor& out, int fewest_queries) = nullptr;
};

void route_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                   const ForwardKernel& kernel);

}  // namespace foveal::cuda
