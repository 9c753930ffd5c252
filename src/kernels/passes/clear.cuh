// Fills part of the workspace with zeros. One thread clears one piece.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/ptx/numbers.cuh"

namespace foveal::passes {

template <class /*EmptyConfig*/>
struct Clear {
  using Params = Pieces;

  FOVEAL_DEVICE static void run(const Params& pieces) {
    ptx::follow_previous_kernel();
    const i64 index = i64{blockIdx.x} * kThreads + threadIdx.x;
    if (index < pieces.count) static_cast<FourWords*>(pieces.data)[index] = {};
  }
};

}  // namespace foveal::passes
