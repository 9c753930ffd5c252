// How the kernels for wide heads tile a problem. A block always owns 64 rows.
#pragma once

#include <cstdint>

#include "cuda/families/sm90/tiling.h"
#include "cuda/plan/kernel_config.h"

namespace foveal::cuda::sm90::wide {

struct WideTiling : Tiling {
  /// Buffers for the streamed factor of the scores, and for the other streamed tile.
  int score_stages = 2;
  int value_stages = 2;
  /// What is gathered comes in pieces of this size.
  int piece_bytes = 16;
  /// See BackwardConfig.
  bool holds_values = false;

  /// Adds the members of WideConfig.
  void describe(KernelConfig& config, const core::Problem& problem) const;
};

WideTiling choose_forward_tiling(const core::Problem& problem, bool gathers);

enum class Gradient : std::uint8_t { q, k, v };

/// The launches for dK and dV have the same steps.
WideTiling choose_backward_tiling(const core::Problem& problem, Gradient gradient);

}  // namespace foveal::cuda::sm90::wide
