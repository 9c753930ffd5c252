// The arguments of the Evoformer kernels.
//
// They serve many sequences of equal lengths that share a pair bias [queries, keys], and each have a key bias
// [keys]. A block owns some positions of one side in a few sequences, and streams the other side.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/scores/packed_biases.h"
#include "rules/divisor.h"

namespace foveal::evoformer {

struct PackParams {
  int queries = 0;
  int keys = 0;
  BroadcastTensor key_bias{};
  BroadcastTensor pair_bias{};
  PackedKeyBias packed_key_bias{};
  /// For a kernel that owns queries, and for one that owns keys. Either may have no steps.
  PackedPairs packed_pairs[2] = {};
  /// Cleared.
  PackedPairs pair_sums{};

  /// The rest is for Hopper's kernels. `summarised` has no planes otherwise.
  HopperTables tables{};
  Planes summarised{.outer = 0};
  float per_scale = 1;
  Rows q{};
  Rows k{};

  /// A warp has one task. These are the counts of each kind, the slowest first.
  [[nodiscard]] FOVEAL_PORTABLE i64 summaries() const { return summarised.count(); }
  [[nodiscard]] FOVEAL_PORTABLE i64 runs_of_keys() const {
    return packed_key_bias.count() * (kStepColumns / 32);
  }
  [[nodiscard]] FOVEAL_PORTABLE i64 tasks() const {
    return summaries() + runs_of_keys() + packed_pairs[0].count() + packed_pairs[1].count();
  }
};

struct UnpackParams {
  PackedPairs sums{};
  BroadcastTensor gradient{};
  rules::BroadcastShape shape{};
};

struct Params {
  Attention attention{};
  /// The axes of the grid, but for the outer batch.
  Divisor tiles{};
  Divisor heads{};
  /// Blocks that differ only in their sequences. Each takes every `reduction_groups`-th group of those.
  Divisor reduction_groups{};
  Rows q{};
  Rows k{};
  Rows v{};
  PackedKeyBias key_bias{};
  PackedPairs pair_bias{};

  Rows out{};
  Rows residual{};
  Rows lse{};
  Rows stats{};
  /// After Hopper's forward, the rows that it left: one entry for each block of a whole pass.
  const FailedRows* failed = nullptr;
  int entries = 0;

  TermSources term_sources{};
  /// The dQ kernel leaves each query's LSE and delta here, for the dK/dV kernel.
  BackwardWorkspace workspace{};
  Rows grad_q{};
  Rows grad_k{};
  Rows grad_v{};
  /// [sequences, heads, keys].
  float* key_sums = nullptr;
  /// With a plane for every outer entry and head. If sums must repeat, each reduction group has its own on
  /// the inner axis.
  PackedPairs pair_sums{};
};

}  // namespace foveal::evoformer
