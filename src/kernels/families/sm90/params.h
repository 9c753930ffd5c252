// The arguments of the Hopper kernels.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/families/sm90/stored/layout.h"
#include "kernels/families/sm90/tile_source.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/attention.h"
#include "kernels/softmax/results.h"
#include "rules/query_scales.h"

namespace foveal::sm90 {

/// The rows of a product that one warpgroup computes.
inline constexpr int kWarpgroupRows = 64;

/// All that a block may have.
inline constexpr int kSharedBytes = 227 * 1024;

/// Buffers for each tile that a backward kernel streams. More were measured to gain nothing.
inline constexpr int kStreamedStages = 2;

/// For products in fp8; see transposer.cuh.
inline constexpr int kTransposedStages = 2;
inline constexpr int kChannelsOfOnes = 8;

struct ForwardParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  /// The bias that comes through shared memory, if one does.
  TileSource bias{};
  /// `out` in boxes of one warp's rows, if it is staged.
  TileSource out_tiles{};
  Attention attention{};
  Schedule schedule{};
  /// For the tensors that are gathered instead.
  Rows q_rows{};
  Rows k_rows{};
  Rows v_rows{};
  ForwardResults results{};
  ForwardParts parts{};
  /// For products in fp8.
  rules::QueryScales q_scales{};
};

/// What the backward for wide heads has too.
struct SharedBackwardParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  TileSource grad_out{};
  TileSource bias{};
  Attention attention{};
  Schedule schedule{};
  BackwardWorkspace workspace{};
};

struct DkDvParams : SharedBackwardParams {
  KeyGradients key_gradients{};
  /// For the fused passes.
  TermSources term_sources{};
  Rows grad_q{};
  stored::Layout stored{};
};

struct DqParams : SharedBackwardParams {
  TermSources term_sources{};
  Rows grad_q{};
  Rows partial_grad_q{};
};

struct ProductParams {
  TileSource k{};
  Attention attention{};
  Schedule schedule{};
  stored::Layout stored{};
  /// One panel of zeros, for the steps that the band hides.
  const void* zeros = nullptr;
  /// dQ in fp32, between the portions of a head.
  void* sums = nullptr;
  Rows grad_q{};
};

struct BiasGradientParams {
  rules::Sequence sequence{};
  rules::Band band{};
  stored::Tile tile{};
  stored::Layout stored{};
  /// A plane is the gradient's queries by keys for one head. This many adjacent heads of the portion add up
  /// to one.
  int members = 1;
  /// The portion's planes.
  int first_plane = 0;
  int planes = 0;
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
  /// Whether its rows are aligned runs of four keys.
  bool stores_fours = false;
};

}  // namespace foveal::sm90
