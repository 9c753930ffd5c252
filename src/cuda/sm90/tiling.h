// Chooses tile shapes. Head sizes decide most; lengths only pick among a few shapes for each.
#pragma once

#include <optional>

#include "core/problem.h"
#include "cuda/device.h"
#include "cuda/scheduling.h"

namespace foveal::cuda::sm90 {

/// Kernels are compiled for head sizes in steps of 16; the copy engine fills the difference with zeros.
constexpr int compiled_size(int head_size) { return round_up(head_size, 16); }

struct Tiling {
  Owner owner = Owner::queries;
  int queries = 0;
  int keys = 0;
  /// Buffers in shared memory for the tiles that a block owns, and for those that it streams.
  int owned_stages = 1;
  int streamed_stages = 2;

  [[nodiscard]] int owned_rows() const { return owner == Owner::keys ? keys : queries; }
};

struct ForwardTiling : Tiling {
  bool queries_in_registers = false;
  bool take_turns = false;
};

/// The kernels of a backward pass. The two that own keys have the same tile shape.
struct BackwardTiling {
  /// Computes dK, and whichever of dV and dQ has no kernel below.
  Tiling grad_k{};
  std::optional<Tiling> grad_v{};
  std::optional<Tiling> grad_q{};
  const char* reason = "";
};

ForwardTiling choose_forward_tiling(const core::Problem& problem, const DeviceInfo& device);
BackwardTiling choose_backward_tiling(const core::Problem& problem);

}  // namespace foveal::cuda::sm90
