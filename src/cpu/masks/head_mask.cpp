#include "cpu/masks/head_mask.h"

#include <algorithm>

#include "cpu/tensors/broadcast.h"
#include "cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

/// A cell of the dense mask is this many queries by a tile of keys.
constexpr int kCellQueries = 16;
constexpr std::uint8_t kSomeVisible = 1;
constexpr std::uint8_t kSomeHidden = 2;

std::uint8_t values_among(const std::uint8_t* visible, int count, i64 stride) {
  std::uint8_t least = 0xFF;
  std::uint8_t most = 0;
  for (int at = 0; at < count; ++at) {
    least = std::min(least, visible[at * stride]);
    most = std::max(most, visible[at * stride]);
  }
  return (most != 0 ? kSomeVisible : 0) | (least == 0 ? kSomeHidden : 0);
}

}  // namespace

MaskSummary::MaskSummary(const core::Problem& problem, int threads) : blocks_(problem, threads) {
  if (problem.mask.columns.given()) sum_up_columns(problem, threads);
  if (problem.dense_mask().given) sum_up_dense(problem.dense_mask(), threads);
}

void MaskSummary::sum_up_columns(const core::Problem& problem, int threads) {
  const rules::ColumnMask& mask = problem.mask.columns;
  const int tiles = ceil_div(mask.keys, kTileKeys);
  const i64 slices = i64{mask.batches} * mask.heads;
  columns_.resize(slices * mask.keys);
  bounds_.resize(slices * tiles);
  hidden_tiles_.resize(slices, HiddenTiles(tiles));
  parallel_for(slices * tiles, kTileKeys * kScalarCost, threads, [&](i64 task) {
    const i64 slice = task / tiles;
    const auto batch = static_cast<int>(slice / mask.heads);
    const auto head = static_cast<int>(slice % mask.heads);
    const auto tile = static_cast<int>(task % tiles);
    const Interval keys = keys_of_tile(tile, mask.keys);
    rules::HiddenQueries hidden = kHiddenFromAll;
    for (int key = keys.begin; key < keys.end; ++key) {
      const rules::HiddenQueries column = mask.hidden(problem.sequences.origin, batch, head, key);
      columns_[slice * mask.keys + key] = column;
      bounds_[task].include(rules::ColumnBounds::of(column));
      hidden = hidden_by_both(hidden, column);
    }
    hidden_tiles_[slice].set(tile, hidden);
  });
  parallel_for(slices, 1.0 * tiles * kScalarCost, threads, [&](i64 slice) { hidden_tiles_[slice].sum_up(); });
}

void MaskSummary::sum_up_dense(const core::InputBroadcast& mask, int threads) {
  const rules::BroadcastShape stored = stored_shape(mask);
  rules::BroadcastShape shape = stored;
  shape.queries = ceil_div(stored.queries, kCellQueries);
  shape.keys = ceil_div(stored.keys, kTileKeys);
  cells_.resize(shape.size());
  cell_strides_ = contiguous_strides(shape);
  parallel_for(row_count(shape), 1.0 * kCellQueries * stored.keys, threads, [&](i64 task) {
    const BroadcastRow strip(shape, task);
    std::uint8_t* const cells = cells_.data() + strip.offset(cell_strides_);
    BroadcastRow row = strip;
    const int end = std::min((strip.query + 1) * kCellQueries, stored.queries);
    for (row.query = strip.query * kCellQueries; row.query < end; ++row.query) {
      const auto* const visible = static_cast<const std::uint8_t*>(mask.data) + row.offset(mask.strides);
      for (int tile = 0; tile < shape.keys; ++tile) {
        if (cells[tile] == (kSomeVisible | kSomeHidden)) continue;
        const Interval keys = keys_of_tile(tile, stored.keys);
        cells[tile] |= values_among(visible + keys.begin * mask.strides.key, keys.size(), mask.strides.key);
      }
    }
  });
}

HeadMask::HeadMask(const core::Problem& problem, const MaskSummary& summary, const rules::Sequence& sequence,
                   int head)
    : band_(problem.band_of(sequence)),
      sequence_(sequence),
      head_(head),
      blocks_(problem.has(kBlockMasks) ? &summary.blocks_ : nullptr),
      others_(problem.has(kMaskKinds - rules::kClassifiedMasks) ? rules::TileClass::partial
                                                                : rules::TileClass::whole),
      cell_strides_(summary.cell_strides_) {
  if (!summary.bounds_.empty()) {
    const rules::ColumnMask& mask = problem.mask.columns;
    const i64 batch = mask.batches == 1 ? 0 : sequence.batch;
    const i64 slice = batch * mask.heads + head / (problem.query_heads / mask.heads);
    columns_ = &summary.columns_[slice * mask.keys];
    bounds_ = &summary.bounds_[slice * ceil_div(mask.keys, kTileKeys)];
    hidden_tiles_ = &summary.hidden_tiles_[slice];
    if (mask.ranks.reorder(sequence.batch)) ranks_ = &mask.ranks;
  }
  if (!summary.cells_.empty()) cells_ = &summary.cells_[cell_strides_.offset(sequence, head)];
}

int HeadMask::next_tile(Interval queries, const rules::TileRange& band_tiles, int tile) const {
  while (tile < band_tiles.tiles.end) {
    if (classify(queries, band_tiles, tile).together() != rules::TileClass::hidden) return tile;
    tile = greater(
        hidden_tiles_ == nullptr ? tile + 1 : hidden_tiles_->next_candidate(ranks_around(queries), tile),
        blocks_ == nullptr ? tile + 1 : blocks_->next_candidate(sequence_, head_, queries, tile));
  }
  return band_tiles.tiles.end;
}

rules::TileClass HeadMask::classify_dense(Interval queries, int tile) const {
  std::uint8_t values = 0;
  for (int strip = queries.begin / kCellQueries; strip < ceil_div(queries.end, kCellQueries); ++strip) {
    values |= cells_[strip * cell_strides_.query + tile * cell_strides_.key];
  }
  if (values == kSomeHidden) return rules::TileClass::hidden;
  return values == kSomeVisible ? rules::TileClass::whole : rules::TileClass::partial;
}

}  // namespace foveal::cpu
