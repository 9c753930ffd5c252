// Divides the sequences of a forward call between a family's tile kernel and the decode kernel.
#pragma once

#include "cuda/plan/kernel_config.h"
#include "cuda/plan/staging.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

/// What a tile kernel is to compute.
struct ForwardTask {
  /// Both have been staged.
  DeviceTensor q{};
  DeviceTensor out{};
  /// Shorter sequences are left to the decode kernel.
  int fewest_queries = 0;
  /// Not 0: it must gather K and V where they lie, in pieces of this size.
  int piece_bytes = 0;

  /// Adds the members of ForwardKernelConfig.
  void describe_cache(KernelConfig& config, const core::Problem& problem) const {
    config.type("Cached", problem.k.dtype)
        .flag("kGathers", piece_bytes > 0)
        .flag("kLargestScore", problem.has(Features::largest_score))
        .number("kPieceBytes", piece_bytes);
  }
};

/// A family's tile kernel.
struct ForwardKernel {
  /// How it reads what it need not gather.
  Reader reader = Reader::threads;
  /// Whether it keeps up with memory even when its tiles are nearly empty.
  bool outruns_memory = false;
  /// Whether it takes this call's fp8 queries as they are, and not widened.
  bool multiplies_fp8 = false;
  /// Returns the schedule's state. If this is null, the decode kernel takes every sequence.
  Address (*launch)(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                    const ForwardTask& task) = nullptr;
};

/// Whether a tile kernel must find each key by itself. The other way out is a copy, which a cache never gets.
bool needs_gathering(const core::ForwardProblem& problem, Reader reader);

void route_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                   const ForwardKernel& kernel);

}  // namespace foveal::cuda
