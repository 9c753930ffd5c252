// The Hopper kernels for heads of over 256 channels, latent ones included, with or without key_indices.
#pragma once

#include "cuda/families/family.h"

namespace foveal::cuda::sm90::wide {

extern const Family kFamily;

/// Whether a head is too wide for the other Hopper kernels.
bool is_wide(const core::Problem& problem);

/// Why these kernels cannot take such a head, or null.
const char* find_obstacle(const core::Problem& problem);

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device);
void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda::sm90::wide
