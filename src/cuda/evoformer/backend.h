// The Evoformer kernels, for calls with two batch axes whose sequences share a pair bias.
#pragma once

#include <memory>
#include <optional>

#include "core/problem.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"

namespace foveal::cuda::evoformer {

/// The index, in Problem::bias, of the bias in each role. It need not be given.
struct BiasRoles {
  int key;
  int pair;
};

/// Empty unless these kernels serve the call. Both passes get the same answer, as their logits must agree.
std::optional<BiasRoles> bias_roles(const core::Problem& problem);

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, BiasRoles roles,
                                      const DeviceInfo& device);
std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, BiasRoles roles,
                                      const DeviceInfo& device);

}  // namespace foveal::cuda::evoformer
