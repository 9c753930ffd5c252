// The Hopper kernels: wgmma and TMA, with a producer warp and several consumer warpgroups.
#pragma once

#include "cuda/families/family.h"

namespace foveal::cuda::sm90 {

inline constexpr int kMaxHeadSize = 256;

extern const Family kFamily;

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda::sm90
