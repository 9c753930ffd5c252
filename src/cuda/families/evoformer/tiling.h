// Chooses the shape of the Evoformer kernels' blocks and warps.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda::evoformer {

enum class Kernel : std::uint8_t { forward, backward_dkdv, backward_dq };

struct Tiling {
  /// What a block owns in each of its sequences.
  int rows = 0;
  int sequences = 0;
  /// What a warp has of that.
  int strips = 0;
  int warp_sequences = 0;
  int chunk_columns = 0;
  int stages = 0;
  int blocks_per_sm = 0;
  /// The head size that is compiled, for q and v alike.
  int width = 0;
  int shared_bytes = 0;

  [[nodiscard]] int threads() const { return 32 * rows / (16 * strips) * (sequences / warp_sequences); }
};

Tiling choose_tiling(const core::Problem& problem, const DeviceInfo& device,
                     const core::InputBroadcast& pair_bias, Kernel kernel);

}  // namespace foveal::cuda::evoformer
