// Chooses tile shapes. Head sizes and features decide most; lengths only pick among a few shapes for each.
#pragma once

#include <optional>

#include "core/problem.h"
#include "cuda/attention.h"

namespace foveal::cuda::sm90 {

/// Which bias comes through shared memory: the first with 16-bit elements that varies by query and by key.
std::optional<int> staged_bias(const core::Problem& problem);

struct Tiling : TileShape {
  /// Buffers in shared memory for the tiles that a block owns, and for the staged bias.
  int owned_stages = 1;
  int bias_stages = 0;
  /// Whether a warpgroup takes its exponentials while its own next product runs, or after it.
  bool overlaps_exponentials = false;
};

struct ForwardTiling : Tiling {
  bool queries_in_registers = false;
  bool takes_turns = false;
};

/// The kernels of a backward pass. The two that own keys have the same tile shape.
struct BackwardTiling {
  /// Computes dK, and whichever of dV and dQ has no kernel below.
  Tiling grad_k{};
  std::optional<Tiling> grad_v{};
  std::optional<Tiling> grad_q{};
  /// Where the kernels that own keys have registers to spare; see early_terms.cuh.
  bool early_terms = false;
  const char* reason = "";
};

ForwardTiling choose_forward_tiling(const core::Problem& problem);
BackwardTiling choose_backward_tiling(const core::BackwardProblem& problem);

}  // namespace foveal::cuda::sm90
