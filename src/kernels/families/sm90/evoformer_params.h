// The argument of Hopper's Evoformer forward.
#pragma once

#include "kernels/families/sm90/params.h"
#include "kernels/scores/packed_biases.h"

namespace foveal::sm90 {

struct EvoformerParams {
  /// An item is this many queries of one head, in two sequences.
  static constexpr int kTileQueries = 2 * kWarpgroupRows;
  static constexpr int kChannels = 32;

  TileSource q{};
  TileSource k{};
  TileSource v{};
  rules::Sequences sequences{};
  float scale = 1;
  /// The axes of the items, fastest first, but for the outer batch. A group is two sequences.
  Divisor tiles{};
  Divisor heads{};
  Divisor groups{};
  int items = 0;
  /// Starts at 0.
  int* claimed = nullptr;
  evoformer::PackedKeyBias key_bias{};
  const evoformer::KeyTerms* key_terms = nullptr;
  evoformer::PackedPairs pair_bias{};
  ForwardResults results{};
  evoformer::FailedRows* failed = nullptr;
};

}  // namespace foveal::sm90
