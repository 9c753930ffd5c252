// Which kernels a Hopper backward pass has, and how they tile a problem.
#pragma once

#include "cuda/families/sm90/stored/tiling.h"

namespace foveal::cuda::sm90 {

struct BackwardTiling {
  /// The dK/dV kernel. It computes dQ too, unless that has a kernel of its own or dS is stored for it.
  Tiling grad_k{};
  std::optional<Tiling> grad_q{};
  std::optional<stored::StoredTiling> stored{};
  /// Whether the dK/dV kernel has the code for that. One kernel then serves the lengths that do and do not.
  bool can_store = false;
  /// Whether its warpgroups have the same keys, with dV in one and dK in the other.
  bool pairs_groups = false;
  /// Whether the dK/dV kernel takes its exponentials under its own next product, or after it.
  bool overlaps_exponentials = false;
  /// Where it has registers to spare; see early_terms.cuh.
  bool early_terms = false;
  /// Of V, in registers.
  int held_channels = 0;
  /// Given if it also preprocesses and postprocesses; see FusedPassState.
  std::optional<int> preprocessed_groups{};
  /// Whether tiny sequences share tiles, in both kernels.
  bool shares_tiles = false;
  const char* reason = "";

  [[nodiscard]] bool sums_grad_q() const { return !grad_q && !stored; }
};

BackwardTiling choose_backward_tiling(const core::BackwardProblem& problem, const DeviceInfo& device);

}  // namespace foveal::cuda::sm90
