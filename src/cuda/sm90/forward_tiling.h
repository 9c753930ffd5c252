// How the Hopper forward kernel tiles a problem.
#pragma once

#include "cuda/device.h"
#include "cuda/sm90/tiling.h"

namespace foveal::cuda::sm90 {

/// kernels/sm90/forward.cuh explains each switch.
struct ForwardTiling : Tiling {
  bool queries_in_registers = false;
  bool takes_turns = false;
  bool skips_steps = false;
  bool stages_result = false;
};

ForwardTiling choose_forward_tiling(const core::ForwardProblem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda::sm90
