// Kernel arguments that every GPU back end shares. The host fills them in, so this is plain C++.
#pragma once

#include "rules/column_mask.h"
#include "rules/dropout.h"
#include "rules/grid.h"
#include "rules/mask.h"
#include "rules/pages.h"
#include "rules/portable.h"
#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal {

/// The rows of a tile that one warp holds; see tiles/fragment.cuh.
inline constexpr int kWarpRows = 16;

/// A tensor in global memory. An optional one that was not given has null `data` and width 0.
struct Rows {
  void* data = nullptr;
  rules::Strides strides{};
  int width = 0;

  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE Element* row(const rules::Sequence& sequence, int head,
                                             int tensor_row) const {
    return static_cast<Element*>(data) + strides.offset(sequence, head, tensor_row);
  }
};

/// A tensor that is broadcast to the scores.
struct Grid {
  void* data = nullptr;
  rules::GridStrides strides{};

  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE Element* head(const rules::Sequence& sequence, int head_index) const {
    return static_cast<Element*>(data) + strides.offset(sequence, head_index);
  }
};

/// What a pre-pass has found out about the masks, for one shape of tile.
struct MaskTables {
  /// The column mask in clean form, [batches, heads, keys], and its summaries, [batches, heads, key tiles].
  rules::HiddenQueries* hidden = nullptr;
  rules::ColumnBounds* bounds = nullptr;
  /// The dense mask's rules::TileClass, with tiles in place of queries and keys.
  Grid classes{};
};

/// The part of the problem that says what to compute, apart from q, k and v.
struct Attention {
  rules::Sequences sequences{};
  int query_heads = 0;
  /// Query heads for each key head.
  int group_size = 1;
  rules::Band band{};
  rules::ColumnMask column_mask{};
  Grid dense_mask{};
  MaskTables mask_tables{};
  rules::ScoreTerms score{};
  Grid bias[2] = {};
  rules::HeadValues sinks{};
  rules::DropoutTerms dropout{};
  float dropout_gain = 1;
  rules::PageTable pages{};
  rules::HeadValues k_scale{};
  rules::HeadValues v_scale{};
};

/// The call's band, with the causal edge of its column mask.
template <class Config>
FOVEAL_PORTABLE rules::BandMask band_of(const Attention& attention, const rules::Sequence& sequence) {
  if constexpr (Config::kColumnMask) {
    return attention.column_mask.band(attention.band, attention.sequences.origin, sequence);
  } else {
    return {attention.band, sequence};
  }
}

/// Numbers the tiles of one side so that a sequence finds its own without a prefix sum. Packed sequences
/// leave gaps.
struct TileNumbers {
  int tile_rows = 0;

  /// The number of a sequence's tile 0.
  [[nodiscard]] FOVEAL_PORTABLE i64 first(const rules::Layout& layout, int batch, int start) const {
    // No sequence has more tiles than rows, which bounds the gaps that empty ones leave.
    return layout.packed() ? lesser<i64>(i64{start / tile_rows} + batch, start)
                           : i64{batch} * ceil_div(layout.rows, tile_rows);
  }

  [[nodiscard]] FOVEAL_PORTABLE i64 count(const rules::Layout& layout, int batch_size) const {
    return first(layout, batch_size, layout.rows);
  }
};

/// The most rows that the tensor cores may add to a gradient in one run; see tiles/carry.cuh. It then drifts
/// by an eighth of fp16's spacing at most.
inline constexpr int kChunkRows = 16384;

/// A natural-log score above which exp2(score * log2(e) - shift) is no longer safe as one fused multiply-add:
/// the rounding error of the shift grows with it. Such rows subtract first.
inline constexpr float kHugeScore = 512;

}  // namespace foveal
