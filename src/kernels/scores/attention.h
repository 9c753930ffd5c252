// What every attention kernel is told about its call. The host fills them in, so this is plain C++.
#pragma once

#include "kernels/functions/captures.h"
#include "kernels/tiles/rows.h"
#include "kernels/tiles/tile_lists.h"
#include "rules/broadcast.h"
#include "rules/divisor.h"
#include "rules/dropout.h"
#include "rules/key_indices.h"
#include "rules/mask.h"
#include "rules/pages.h"
#include "rules/portable.h"
#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal {

/// A tensor that is broadcast to the scores.
struct BroadcastTensor {
  void* data = nullptr;
  rules::BroadcastStrides strides{};

  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE Element* head(const rules::Sequence& sequence, int head_index) const {
    return static_cast<Element*>(data) + strides.offset(sequence, head_index);
  }
};

/// A mask function's answers for the first few steps of each tile that ask it; see passes/pack_function.cuh.
struct FunctionSteps {
  /// What a Step has bits for.
  static constexpr int kMost = (1 << 19) - 1;

  /// PackedSlots for [numbers, of_tile].
  u32* slots = nullptr;
  TileNumbers numbers{};
  int of_tile = 0;
};

/// What a pre-pass has found out about the masks, for one shape of tile.
struct MaskTables {
  /// The column mask in clean form, [batches, heads, keys], and its summaries, [batches, heads, key tiles].
  rules::HiddenQueries* hidden = nullptr;
  rules::ColumnBounds* bounds = nullptr;
  /// The dense mask's rules::TileClass, with tiles in place of queries and keys.
  BroadcastTensor classes{};
  /// PackedSlots for each of those tiles.
  u32* visible_slots = nullptr;
  TileLists lists{};
  FunctionSteps function_steps{};
};

/// What a logit is multiplied by to make a score; see logit_unit. The host works out the other two, so that a
/// main loop can take them straight from constant memory.
struct LogitUnit {
  float value = 1;
  float times_log2e = kLog2E;
  float reciprocal = 1;
};

/// The part of the problem that says what to compute, apart from q, k and v.
struct Attention {
  rules::Sequences sequences{};
  int query_heads = 0;
  /// Query heads for each key head.
  int group_size = 1;
  /// The query heads that share a tile's rows; see tiles/query_rows.cuh.
  Divisor packed_heads{};
  rules::MaskTerms mask{};
  MaskTables mask_tables{};
  rules::KeyIndices key_indices{};
  rules::ScoreTerms score{};
  LogitUnit logit_unit{};
  BroadcastTensor bias[2] = {};
  rules::HeadValues sinks{};
  rules::DropoutTerms dropout{};
  float dropout_gain = 1;
  rules::PageTable pages{};
  Divisor page_size{};
  rules::HeadValues k_scale{};
  rules::HeadValues v_scale{};
  Captures captures{};
};

FOVEAL_PORTABLE rules::Mask mask_of(const Attention& attention, const rules::Sequence& sequence, int head) {
  return {attention.mask, attention.sequences.origin, sequence, head, attention.query_heads};
}

/// An fp8 cache's `k_scale` or `v_scale`, for a query head.
FOVEAL_PORTABLE float cache_scale(const rules::HeadValues& scales, const Attention& attention,
                                  const rules::Sequence& sequence, int head) {
  return scales.given() ? scales.at(sequence.batch, head / attention.group_size) : 1;
}

/// The call's band, with the causal edge of its column mask.
template <class Config>
FOVEAL_PORTABLE rules::BandMask band_of(const Attention& attention, const rules::Sequence& sequence) {
  if constexpr (has_any(Config::kMasks, Features::column_mask)) {
    return attention.mask.columns.band(attention.mask.band, attention.sequences.origin, sequence);
  } else {
    return {attention.mask.band, sequence};
  }
}

/// What a column mask's intervals are held against, to classify a tile of these queries.
template <class Config>
FOVEAL_PORTABLE Interval ranks_around(const Attention& attention, const rules::Sequence& sequence,
                                      Interval queries) {
  const bool ranked = has_any(Config::kMasks, Features::query_ranks);
  return ranked ? attention.mask.columns.ranks.around(sequence.batch, queries) : queries;
}

/// A natural-log score above which exp2(S * log2(e) - m * log2(e)) is no longer safe as one fused
/// multiply-add, because the rounding error of its second term grows with m. Such rows subtract m first.
inline constexpr float kHugeScore = 512;

}  // namespace foveal
