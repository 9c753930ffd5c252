// Divides the sequences of a forward call between a back end's own kernel and the decode kernel.
#pragma once

#include "cuda/device.h"
#include "cuda/staging.h"

namespace foveal::cuda {

/// A back end's kernel for sequences with many queries.
struct ForwardKernel {
  /// Why it cannot serve this call, or null. The decode kernel then takes its part, with its tallest tiles.
  const char* obstacle = nullptr;
  Reader reader = Reader::threads;
  /// Whether it keeps up with memory even when its tiles are half empty.
  bool outruns_memory = false;
  /// `q` and `out` have been staged. Returns the schedule's state.
  Address (*launch)(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                    const DeviceTensor& q, const DeviceTensor& out, int fewest_queries) = nullptr;
};

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                  const ForwardKernel& kernel);

}  // namespace foveal::cuda
