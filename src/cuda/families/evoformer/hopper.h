// Plans the forward's first pass on Hopper; see kernels/families/sm90/evoformer_forward.cuh.
#pragma once

#include <array>

#include "cuda/families/evoformer/packing.h"
#include "cuda/plan/staging.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::evoformer {

/// A call that names sm90 gets it at any size.
bool suits_hopper(const core::ForwardProblem& problem, const DeviceInfo& device,
                  const core::InputBroadcast& pair_bias);

/// Returns where it leaves the rows that failed. `inputs` are q, k and v.
Address launch_hopper(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                      const std::array<DeviceTensor, 3>& inputs, const PackedBiases& biases, DType pair_dtype,
                      const DeviceTensor& out);

}  // namespace foveal::cuda::evoformer
