// The arguments of the Hopper kernels.
#pragma once

#include "kernels/backward_workspace.h"
#include "kernels/params.h"
#include "kernels/schedule.h"
#include "kernels/sm90/tile_source.h"

namespace foveal::sm90 {

/// All that a block may have.
inline constexpr int kSharedBytes = 227 * 1024;

/// Buffers for each streamed tile. More were measured to gain nothing.
inline constexpr int kStreamedStages = 2;

struct ForwardParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  /// The bias that comes through shared memory, if one does.
  TileSource bias{};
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
  TileSource bias{};
  Attention attention{};
  Schedule schedule{};
  BackwardWorkspace workspace{};
  Rows grad_q{};
  Rows grad_k{};
  Rows grad_v{};
  /// Where the parts of a split tile leave their fp32 sums; a part's number stands for the head.
  Rows partial_k{};
  Rows partial_v{};
};

}  // namespace foveal::sm90
