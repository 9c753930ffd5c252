// The arguments of the Hopper kernels.
#pragma once

#include "kernels/backward_workspace.h"
#include "kernels/params.h"
#include "kernels/schedule.h"
#include "kernels/sm90/tile_source.h"

namespace foveal::sm90 {

/// All that a block may have.
inline constexpr int kSharedBytes = 227 * 1024;

struct ForwardParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  Attention attention{};
  Schedule schedule{};
  Rows out{};
  Rows lse{};
  Rows stats{};
};

struct BackwardParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  TileSource grad_out{};
  Attention attention{};
  Schedule schedule{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
  Rows grad_k{};
  Rows grad_v{};
};

}  // namespace foveal::sm90
