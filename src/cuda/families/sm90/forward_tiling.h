// How the Hopper forward kernel tiles a problem.
#pragma once

#include "cuda/families/sm90/tiling.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::sm90 {

/// kernels/families/sm90/forward.cuh explains each switch.
struct ForwardTiling : Tiling {
  bool queries_in_registers = false;
  bool splits = false;
  bool in_turn = false;
  bool ping_pong = false;
  bool prepares_early = false;
  bool skips_steps = false;
  bool skips_cells = false;
  bool stages_chunks = false;
  int staged_channels = 0;
};

/// Otherwise fp8 queries are widened.
bool multiplies_fp8(const core::Problem& problem);

ForwardTiling choose_forward_tiling(const core::ForwardProblem& problem, const DeviceInfo& device,
                                    bool gathers);

}  // namespace foveal::cuda::sm90
