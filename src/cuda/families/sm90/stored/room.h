// The room that stored dS takes in the workspace. Choosing the portions and planning them both go by it.
#pragma once

#include "cuda/families/sm90/stored/costs.h"
#include "cuda/families/sm90/tiling.h"

namespace foveal::cuda::sm90::stored {

/// For one key head of a portion, with all its query heads.
struct Room {
  Room(const core::Problem& problem, kernels::Tile tile, int tile_stride)
      : tiles(tile.count(problem.sequences.keys.rows)),
        row_panels(kernels::row_panels(problem.band_of(problem.sequences[0]), tile, tiles, tile_stride)) {
    // The first portion is the largest.
    const kernels::Layout first{.tiles = ceil_div(tiles, tile_stride), .row_panels = row_panels};
    const i64 heads = problem.group_size();
    // Layout::head_panels in 64 bits, since the strides that are tried may be far too short for a long head.
    panel_bytes = heads * first.pairs() * tile.strips() * row_panels * kernels::kPanelBytes;
    const i64 rows = heads * round_up(problem.sequences.queries.rows, kTileQueries);
    if (tile_stride > 1) sum_bytes = rows * compiled_size(problem.head_size) * i64{sizeof(float)};
  }

  /// The tiles of keys in the head, over all portions.
  int tiles;
  int row_panels;
  i64 panel_bytes = 0;
  /// dQ in fp32, which waits there between the portions that share a head.
  i64 sum_bytes = 0;
};

}  // namespace foveal::cuda::sm90::stored
