// How TMA addresses one sequence of one head, with zeros past the sequence's end.
//
// A tensor map clips only at the end of an axis, and rows past a sequence may hold NaN. So the map has the
// axes (channel, row, fine, coarse), and a sequence is addressed as the *last* rows of the row axis. The
// other two axes make up the difference, and the batch and head offsets too: between them they span any
// multiple of 16 bytes, negative ones by wrapping round 2^64. One map thus serves every layout, and is never
// rewritten.
#pragma once

#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::sm90 {

/// Coordinates of a sequence's first row.
struct TileOrigin {
  int row;
  int fine;
  int coarse;
};

struct TileSource {
  static constexpr int kFineStrideBits = 4;
  static constexpr int kAxisBits = 30;
  static constexpr int kCoarseStrideBits = kFineStrideBits + kAxisBits;

  /// The driver's opaque tensor map.
  alignas(64) u64 map[16] = {};
  /// In bytes.
  rules::Strides strides{};
  int rows = 0;

  [[nodiscard]] FOVEAL_PORTABLE TileOrigin origin(const rules::Sequence& sequence, rules::Span span,
                                                  int head) const {
    const u64 offset = strides.offset(sequence, head, span.end() - rows);
    return {.row = rows - span.length,
            .fine = static_cast<int>((offset >> kFineStrideBits) % (1U << kAxisBits)),
            .coarse = static_cast<int>(offset >> kCoarseStrideBits)};
  }
};

}  // namespace foveal::sm90
