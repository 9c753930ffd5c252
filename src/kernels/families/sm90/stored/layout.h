// Where the dS of a Portion lies in the workspace, between the dK/dV kernel and the product for dQ.
//
// It is kept in panels of 64 keys by 32 queries, each as shared memory wants it, so that one bulk copy loads
// it. A strip of 64 keys has a panel only where its tile has a step. Under a causal mask the first tile has
// the most steps and the last the fewest, so tiles are paired from both ends, and a pair shares a row:
//
//   row 0   | tile 0                        | tile 3 |
//   row 1   | tile 1               |     tile 2      |
#pragma once

#include "kernels/schedule/portion.h"
#include "rules/band.h"

namespace foveal::sm90::stored {

inline constexpr int kPanelKeys = 64;
inline constexpr int kPanelQueries = 32;
inline constexpr int kPanelBytes = kPanelKeys * kPanelQueries * 2;
/// What each block of bias_gradient.cuh takes.
inline constexpr int kBiasPanels = 2;

/// The dK/dV kernel's tile of scores, in whole panels.
struct Tile {
  int keys;
  int queries;

  [[nodiscard]] FOVEAL_PORTABLE constexpr int strips() const { return keys / kPanelKeys; }

  [[nodiscard]] FOVEAL_PORTABLE int count(int sequence_keys) const { return ceil_div(sequence_keys, keys); }

  /// The panels that each strip of tile number `tile` has, counted along the sequence's queries.
  [[nodiscard]] FOVEAL_PORTABLE Interval panels(const rules::BandMask& band, int tile) const {
    const Interval steps = band.query_tiles({tile * keys, (tile + 1) * keys}, queries).tiles;
    return {steps.begin * (queries / kPanelQueries), steps.end * (queries / kPanelQueries)};
  }
};

/// The panels in a row, so that every pair of a head's `tiles` fits, in each portion of that stride.
FOVEAL_PORTABLE int row_panels(const rules::BandMask& band, Tile tile, int tiles, int tile_stride) {
  int most = 0;
  for (int first = 0; first < tile_stride; ++first) {
    const Portion portion{.first_tile = first, .tile_stride = tile_stride};
    const auto size = [&](int number) { return tile.panels(band, portion.tile(number)).size(); };
    for (int left = 0, right = portion.tiles_before(tiles) - 1; left <= right; ++left, --right)
      most = greater(most, size(left) + (left < right ? size(right) : 0));
  }
  return most;
}

struct Layout {
  /// Null if dS is not stored.
  void* panels = nullptr;
  Portion portion{};
  /// The portion's tiles in one head.
  int tiles = 0;
  int row_panels = 0;

  [[nodiscard]] FOVEAL_PORTABLE int pairs() const { return ceil_div(tiles, 2); }
  [[nodiscard]] FOVEAL_PORTABLE int head_panels(int strips) const { return pairs() * strips * row_panels; }

  /// For the first strip of the portion's tile `number`, which has the panels `own`, and for the first head:
  /// where the panel of query 0 would be. Each further strip is a row later.
  [[nodiscard]] FOVEAL_PORTABLE int origin(int number, Interval own, int strips) const {
    if (number < pairs()) return number * strips * row_panels - own.begin;
    return (tiles - 1 - number) * strips * row_panels + row_panels - own.end;
  }

  [[nodiscard]] FOVEAL_PORTABLE unsigned char* panel(int index) const {
    return static_cast<unsigned char*>(panels) + i64{index} * kPanelBytes;
  }
};

/// A panel's row has its queries in the order in which the lanes of a quad hold them, so that each lane
/// writes 16 bytes. This gives the query at a position.
FOVEAL_PORTABLE constexpr int query_at(int position) {
  return position / kPanelQueries * kPanelQueries + position % 8 / 2 * 8 + position % kPanelQueries / 8 * 2 +
         position % 2;
}

}  // namespace foveal::sm90::stored
