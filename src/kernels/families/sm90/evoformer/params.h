// The arguments of Hopper's Evoformer kernels.
#pragma once

#include "kernels/families/sm90/params.h"
#include "kernels/scores/packed_biases.h"

namespace foveal::sm90 {

/// What both passes take. An item is a tile of one head's queries, or keys, in a group of sequences.
struct EvoformerParams {
  static constexpr int kTileRows = 2 * kWarpgroupRows;
  static constexpr int kChannels = 32;

  Attention attention{};
  /// The axes of the items, fastest first, but for the outer batch.
  Divisor tiles{};
  Divisor heads{};
  Divisor groups{};
  int items = 0;
  /// Starts at 0. If it is null, the blocks take the items in turn.
  int* claimed = nullptr;
  evoformer::PackedKeyBias key_bias{};
  evoformer::PackedPairs pair_bias{};
  evoformer::HopperTables tables{};
};

struct EvoformerForwardParams : EvoformerParams {
  TileSource q{};
  TileSource k{};
  TileSource v{};
  TileSource out{};
  Rows residual{};
  Rows lse{};
  Rows stats{};
  evoformer::FailedRows* failed = nullptr;
};

/// What the backward needs to know of 64 queries.
struct QueryValues {
  /// -LSE / scale and the key's bias, or zeros for a careful query. Then -delta.
  evoformer::Addends addends[2];
  /// A careful query has a row max that is not 0.
  QueryTerms<evoformer::kStepColumns> terms;
};

/// [sequences, heads, steps].
struct QueryValueTable {
  QueryValues* data = nullptr;
  int heads = 0;
  int steps = 0;

  [[nodiscard]] FOVEAL_PORTABLE QueryValues& at(const rules::Sequence& sequence, int head, int step) const {
    return data[(i64{sequence.batch} * heads + head) * steps + step];
  }
};

struct QueryValuesParams {
  rules::Sequences sequences{};
  /// The axes of the warps, fastest first, but for the outer batch.
  Divisor heads{};
  Divisor strips{};
  Divisor inner_size{};
  TermSources sources{};
  /// No kernel of this call writes the sources.
  bool reads_only_inputs = false;
  float per_scale = 1;
  /// Only the layout of the first copy.
  evoformer::PackedPairs pair_bias{};
  evoformer::HopperTables tables{};
  QueryValueTable values{};
};

struct EvoformerBackwardParams : EvoformerParams {
  /// One of these is Q and dO, and the other K and V.
  TileSource owned[2] = {};
  TileSource streamed[2] = {};
  /// dQ, or dK and dV.
  TileSource gradients[2] = {};
  QueryValueTable query_values{};
  /// [sequences, heads, keys].
  float* key_sums = nullptr;
  /// Group g adds to the planes at g modulo their count on the inner axis.
  evoformer::PackedPairs pair_sums{};
};

}  // namespace foveal::sm90
