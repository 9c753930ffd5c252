// Numbers for the tiles of a whole batch.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal {

/// Numbers the tiles of one side so that a sequence finds its own without a prefix sum. Packed sequences
/// leave gaps.
struct TileNumbers {
  int tile_rows = 0;
  /// The rows that each query makes; see tiles/query_rows.cuh.
  int packed_heads = 1;

  /// The tiles of a sequence.
  [[nodiscard]] FOVEAL_PORTABLE int of(int length) const {
    return ceil_div(length * packed_heads, tile_rows);
  }

  /// The number of a sequence's tile 0.
  [[nodiscard]] FOVEAL_PORTABLE i64 first(const rules::Layout& layout, int batch, int start) const {
    // No sequence has more tiles than rows, which bounds the gaps that empty ones leave.
    const int whole_tiles = start * packed_heads / tile_rows;
    const int if_packed = whole_tiles + lesser(batch, start * packed_heads - whole_tiles);
    const i64 if_padded = i64{batch} * of(layout.rows);
    return layout.packed() ? if_packed : if_padded;
  }

  [[nodiscard]] FOVEAL_PORTABLE i64 count(const rules::Layout& layout, int batch_size) const {
    return first(layout, batch_size, layout.rows);
  }
};

}  // namespace foveal
