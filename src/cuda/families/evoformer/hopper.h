// Plans the kernels of kernels/families/sm90/evoformer.
#pragma once

#include "cuda/families/evoformer/operands.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::evoformer::hopper {

/// A call that names sm90 gets them at any size.
bool suits_forward(const core::ForwardProblem& problem, const DeviceInfo& device, BiasRoles roles);
bool suits_backward(const core::BackwardProblem& problem, const DeviceInfo& device, BiasRoles roles);

/// The mma.sync forward, which does the rows that fail, can read the same copies.
PackingOrder forward_order();
PackingOrder backward_order(const core::Problem& problem, const DeviceInfo& device, BiasRoles roles);

/// Returns where it leaves the rows that failed.
Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const Operands& operands, const DeviceTensor& out);

void launch_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                     const Operands& operands, const BackwardOperands& backward);

}  // namespace foveal::cuda::evoformer::hopper
