// What all of a call's masks together do to tiles.
#pragma once

#include <cstdint>
#include <vector>

#include "core/problem.h"
#include "cpu/masks/block_summary.h"
#include "cpu/masks/hidden_tiles.h"
#include "cpu/tiling.h"
#include "rules/band.h"
#include "rules/broadcast.h"
#include "rules/column_mask.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::cpu {

/// Sums up the column mask and the dense mask, in one pass over each. Entries beyond a sequence's lengths are
/// counted too, which at worst makes a tile partial.
class MaskSummary {
 public:
  MaskSummary(const core::Problem& problem, int threads);

 private:
  friend class HeadMask;

  void sum_up_columns(const core::Problem& problem, int threads);
  void sum_up_dense(const core::InputBroadcast& mask, int threads);

  BlockSummary blocks_;
  /// [batch, mask head, key] and [batch, mask head, key tile].
  std::vector<rules::HiddenQueries> columns_;
  std::vector<rules::ColumnBounds> bounds_;
  /// [batch, mask head].
  std::vector<HiddenTiles> hidden_tiles_;
  /// Which values occur in each cell of the dense mask. Its query axis counts strips of rows and its key axis
  /// tiles, and it is broadcast wherever the mask is.
  std::vector<std::uint8_t> cells_;
  rules::BroadcastStrides cell_strides_{};
};

/// What each mask does to one tile.
struct TileClasses {
  rules::TileClass band = rules::TileClass::hidden;
  rules::TileClass columns = rules::TileClass::whole;
  rules::TileClass dense = rules::TileClass::whole;
  /// The block mask and the mask function. Only the latter is applied to a panel's or a strip's partial tile.
  rules::TileClass blocks = rules::TileClass::whole;
  /// Those beyond rules::kClassifiedMasks.
  rules::TileClass others = rules::TileClass::whole;

  [[nodiscard]] rules::TileClass together() const {
    return lesser(lesser(lesser(band, blocks), others), lesser(columns, dense));
  }
};

/// The masks of one head of one sequence.
class HeadMask {
 public:
  HeadMask(const core::Problem& problem, const MaskSummary& summary, const rules::Sequence& sequence,
           int head);

  [[nodiscard]] const rules::BandMask& band() const { return band_; }
  [[nodiscard]] const rules::HiddenQueries& column(int key) const { return columns_[key]; }
  /// Whether the columns count the queries in another order than their own.
  [[nodiscard]] bool ranks_queries() const { return ranks_ != nullptr; }
  /// Whether there is a mask besides the band.
  [[nodiscard]] bool sparse() const { return bounds_ != nullptr || cells_ != nullptr || blocks_ != nullptr; }

  /// `band_tiles` is the band's answer for the same queries.
  [[nodiscard]] TileClasses classify(Interval queries, const rules::TileRange& band_tiles, int tile) const {
    using enum rules::TileClass;
    if (!band_tiles.tiles.contains(tile)) return {};
    // Tiles are cut off where the sequence ends, so that edge needs no element test.
    const bool inside_band =
        tile >= band_tiles.whole.begin &&
        keys_of_tile(tile, sequence_.keys.length).end <= band_.keys_of(queries.begin).end;
    return {.band = inside_band ? whole : partial,
            .columns = bounds_ == nullptr ? whole : classify_columns(queries, tile),
            .dense = cells_ == nullptr ? whole : classify_dense(queries, tile),
            .blocks = blocks_ == nullptr ? whole : blocks_->classify(sequence_, head_, queries, tile),
            .others = others_};
  }

  /// The first tile from `tile` on that is not hidden, or else the end of `band_tiles`.
  [[nodiscard]] int next_tile(Interval queries, const rules::TileRange& band_tiles, int tile) const;

 private:
  [[nodiscard]] rules::TileClass classify_columns(Interval queries, int tile) const {
    const Interval ranks = ranks_around(queries);
    return hidden_tiles_->hides(ranks, tile) ? rules::TileClass::hidden : bounds_[tile].classify(ranks);
  }
  [[nodiscard]] Interval ranks_around(Interval queries) const {
    return ranks_ == nullptr ? queries : ranks_->around(sequence_.batch, queries);
  }
  [[nodiscard]] rules::TileClass classify_dense(Interval queries, int tile) const;

  rules::BandMask band_;
  rules::Sequence sequence_;
  int head_;
  const BlockSummary* blocks_;
  rules::TileClass others_;
  const rules::HiddenQueries* columns_ = nullptr;
  const rules::ColumnBounds* bounds_ = nullptr;
  const HiddenTiles* hidden_tiles_ = nullptr;
  const rules::QueryRanks* ranks_ = nullptr;
  const std::uint8_t* cells_ = nullptr;
  const rules::BroadcastStrides& cell_strides_;
};

}  // namespace foveal::cpu
