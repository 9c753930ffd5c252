// The forward pass for a sequence with few queries. Each lane holds a key, and the rows are all the queries
// of the heads that share it, so a key is read and converted once for all of them.
//
// Every sum is the same chain of roundings as in a panel. So a decoded token has the bits that training gives
// it, and the backward recomputes these very scores.
#pragma once

#include <cstddef>
#include <vector>

#include "core/problem.h"
#include "cpu/masks/head_mask.h"
#include "cpu/schedule/splits.h"
#include "cpu/simd/scores/dropout.h"
#include "cpu/simd/scores/scores.h"
#include "cpu/simd/split_merge.h"
#include "cpu/simd/split_sums.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/multiply.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/transpose.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tensors/lookahead.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct DecodeScratch {
  using Rows = Floats<std::size_t{kMaxDecodeRows} * KeyRows::kPitch>;

  Rows q;
  /// First dot products, then S, then P.
  Rows p;
  /// exp(m_before - m), for the current tile.
  Floats<kMaxDecodeRows> rescale;
  /// First K as [channel, key], then V as [key, channel], so that it stays in the first-level cache.
  Floats<std::size_t{kTileKeys} * KeyRows::kPitch> tile;
  Floats<std::size_t{kLanes} * KeyRows::kPitch> staging;
  SplitSums::Storage split;
  ScoreScratch scores;
};

/// Sums splits. It takes all of its key heads through one tile before the next, which is the order in which
/// most caches lie in memory.
class SplitWalk {
 public:
  SplitWalk(const core::Problem& problem, const MaskSummary& masks, const DecodeRows& rows, Interval tiles)
      : problem_(problem),
        rows_(rows),
        end_tile_(tiles.end),
        lookahead_(problem),
        scratch_(thread_scratch<DecodeScratch>()) {
    masks_.reserve(rows.heads.size());
    for (int head = rows.heads.begin; head < rows.heads.end; ++head) {
      masks_.emplace_back(problem, masks, rows.sequence, head);
      load_queries(problem, rows.sequence, head, rows.strip.queries, q(head));
      apply_cache_scale(problem.k_scale, {rows.sequence.batch, key_head_of(head)}, q(head),
                        rows.strip.queries.size(), problem.head_size);
    }
    band_tiles_ = masks_.front().band().key_tiles(rows.strip.queries, kTileKeys);
    next_ = first_visible({tiles.begin, group_from(rows.heads.begin)});
    next_tile_ = locate(next_);
  }

  /// Sums the tiles from where the last call ended.
  void sum_until(int end_tile, const SplitSums& sums) {
    sums.clear();
    while (next_.tile < end_tile) {
      const Step step = next_;
      const KeyTile tile = next_tile_;
      next_ = first_visible(after(step));
      if (next_.tile != step.tile) next_tile_ = locate(next_);
      lookahead_.aim_at(next_tile_, key_head_of(next_.heads.begin));
      attend(step, tile, sums);
    }
  }

 private:
  /// One tile, and heads that read the same keys.
  struct Step {
    int tile = 0;
    Interval heads{};
  };

  [[nodiscard]] int key_head_of(int head) const { return head / problem_.group_size(); }
  [[nodiscard]] Interval keys_of(Step step) const {
    return keys_of_tile(step.tile, rows_.sequence.keys.length);
  }
  [[nodiscard]] const HeadMask& mask(int head) const { return masks_[head - rows_.heads.begin]; }
  Matrix q(int head) { return Matrix{scratch_.q.data(), KeyRows::kPitch}.from(rows_.first_of(head)); }

  [[nodiscard]] Interval group_from(int head) const {
    const int group = heads_sharing_keys(problem_);
    return {head, lesser((head / group + 1) * group, rows_.heads.end)};
  }

  [[nodiscard]] Step after(Step step) const {
    if (step.heads.end < rows_.heads.end) return {step.tile, group_from(step.heads.end)};
    return {step.tile + 1, group_from(rows_.heads.begin)};
  }

  [[nodiscard]] TileClasses classify(int head, int tile) const {
    return mask(head).classify(rows_.strip.queries, band_tiles_, tile);
  }

  [[nodiscard]] Step first_visible(Step step) const {
    for (; step.tile < end_tile_; step = after(step)) {
      for (int head = step.heads.begin; head < step.heads.end; ++head) {
        if (classify(head, step.tile).together() != rules::TileClass::hidden) return step;
      }
    }
    return step;
  }

  [[nodiscard]] KeyTile locate(Step step) const {
    return {problem_, rows_.sequence, step.tile < end_tile_ ? keys_of(step) : Interval{}};
  }

  void attend(Step step, const KeyTile& tile, const SplitSums& sums) {
    const int key_head = key_head_of(step.heads.begin);
    const int first_row = rows_.first_of(step.heads.begin);
    const int rows = rows_.first_of(step.heads.end) - first_row;
    const int keys = tile.rows().size();
    const Matrix p{scratch_.p.data(), KeyRows::kPitch};

    const Matrix k = load_keys(tile.k(key_head), keys);
    // S = Q K^T
    multiply(Upright(q(step.heads.begin)), k, {.rows = rows, .depth = problem_.head_size, .columns = keys},
             Assign{p}, lookahead_);
    for (int head = step.heads.begin; head < step.heads.end; ++head) {
      make_probabilities(head, step, p.from(rows_.first_of(head) - first_row), sums);
    }
    const Matrix v = load_values(tile.v(key_head), keys);
    // O = exp(m_before - m) * O + P V
    multiply(Upright(p), v, {.rows = rows, .depth = keys, .columns = problem_.value_size},
             RescaleRowsAndAdd{sums.values(first_row), &scratch_.rescale[first_row]}, lookahead_);
  }

  /// The products are too short to prefetch a whole tile in, so loading K and V each does half of that.
  void load_and_look_ahead(const TileRows& from, Interval keys, int channels, Matrix to) {
    constexpr int kKeysAtOnce = 8;
    for (int first = keys.begin; first < keys.end; first += kKeysAtOnce) {
      const Interval some{first, lesser(first + kKeysAtOnce, keys.end)};
      for (int key = 0; key < some.size(); key += 2) lookahead_.step();
      load_rows(from, some, channels, to.from(first - keys.begin));
    }
  }

  Matrix load_keys(const TileRows& from, int keys) {
    const Matrix staging{scratch_.staging.data(), pitch_for(problem_.head_size)};
    const Matrix columns{scratch_.tile.data(), kTileKeys};
    for (int first = 0; first < keys; first += kLanes) {
      load_and_look_ahead(from, {first, lesser(first + kLanes, keys)}, problem_.head_size, staging);
      transpose_vectors(staging, problem_.head_size, columns.from(0, first));
    }
    return columns;
  }

  Matrix load_values(const TileRows& from, int keys) {
    const Matrix rows{scratch_.tile.data(), pitch_for(problem_.value_size)};
    load_and_look_ahead(from, {0, keys}, problem_.value_size, rows);
    return rows;
  }

  /// Turns one head's dot products into P = exp(S - m).
  void make_probabilities(int head, Step step, Matrix tile, const SplitSums& sums) {
    const Interval keys = keys_of(step);
    const float factor = Scores(problem_, rows_.sequence, head, mask(head), scratch_.scores)
                             .make(tile, rows_.strip, keys, classify(head, step.tile));
    for (int query = 0; query < rows_.strip.queries.size(); ++query) {
      const int row = rows_.first_of(head) + query;
      scratch_.rescale[row] = sums.softmax_step(row, tile.at(query), keys.size(), factor);
    }
    TileDropout(problem_, rows_.sequence, head).draw_and_apply(tile, rows_.strip, keys);
  }

  const core::Problem& problem_;
  const DecodeRows& rows_;
  int end_tile_;
  std::vector<HeadMask> masks_;
  rules::TileRange band_tiles_;
  Step next_;
  KeyTile next_tile_;
  Lookahead lookahead_;
  DecodeScratch& scratch_;
};

inline void decode(const core::ForwardProblem& problem, const MaskSummary& masks, const DecodeTask& task,
                   float* kept) {
  const DecodeRows rows(problem, task);
  const Splits splits(problem, rows.sequence);
  const Interval tiles = splits.tiles(task.splits);
  SplitWalk walk(problem, masks, rows, tiles);
  if (task.kept_at >= 0) {
    return walk.sum_until(tiles.end, SplitSums(kept + task.kept_at, rows.count(), problem.value_size));
  }
  const SplitMerge merge(problem, rows);
  const SplitSums sums(thread_scratch<DecodeScratch>().split.data(), rows.count(), problem.value_size);
  for (int split = task.splits.begin; split < task.splits.end; ++split) {
    walk.sum_until(splits.tiles({split, split + 1}).end, sums);
    merge.add(sums);
  }
  merge.store();
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
