// The forward pass for a sequence with few queries. Each lane holds a key, and the rows are all the queries
// of the heads that share it, so a key is read and converted once for all of them.
//
// A dot product is the same chain of roundings as in a panel, so the backward recomputes these very scores.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "core/problem.h"
#include "cpu/head_rows.h"
#include "cpu/key_tile.h"
#include "cpu/lookahead.h"
#include "cpu/masks.h"
#include "cpu/parallel.h"
#include "cpu/row_stats.h"
#include "cpu/simd/dropout.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/split_sums.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vector.h"
#include "cpu/splits.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct DecodeScratch {
  using Rows = Floats<std::size_t{kMaxDecodeRows} * KeyRows::kPitch>;
  using Sums = Floats<std::size_t{kMaxDecodeRows} * split_sums_pitch(core::kMaxHeadSize)>;

  Rows q;
  /// First dot products, then scores, then weights.
  Rows weights;
  /// First K as [channel, key], then V as [key, channel], so that one tile's worth of the cache holds both.
  KeyRows tile;
  Floats<std::size_t{kLanes} * KeyRows::kPitch> staging;
  Sums split;
  Sums merged;
  ScoreScratch scores;
};

/// A task's rows: each query of its first head, then of its second, and so on.
struct DecodeRows {
  DecodeRows(const core::Problem& problem, const DecodeTask& task)
      : sequence(problem.sequences[task.batch]), heads(task.heads), strip{{0, sequence.queries.length}} {}

  [[nodiscard]] int first_of(int head) const { return (head - heads.begin) * strip.queries.size(); }
  [[nodiscard]] int count() const { return first_of(heads.end); }

  rules::Sequence sequence;
  Interval heads;
  Strip strip;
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
      load_rows(query_rows(problem.q, rows.sequence, head), rows.strip.queries, problem.head_size, q(head));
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
    const Matrix weights{scratch_.weights.data(), KeyRows::kPitch};

    const Matrix k = load_keys(tile.k(key_head), keys);
    multiply(Upright(q(step.heads.begin)), k, {.rows = rows, .depth = problem_.head_size, .columns = keys},
             Assign{weights}, lookahead_);
    for (int head = step.heads.begin; head < step.heads.end; ++head) {
      weigh(head, step, weights.from(rows_.first_of(head) - first_row), sums);
    }
    const Matrix v = load_values(tile.v(key_head), keys);
    multiply(Upright(weights), v, {.rows = rows, .depth = keys, .columns = problem_.value_size},
             Add{sums.values(first_row)}, lookahead_);
  }

  Matrix load_keys(const TileRows& from, int keys) {
    const Matrix staging{scratch_.staging.data(), pitch_for(problem_.head_size)};
    const Matrix columns{scratch_.tile.matrix().data, kTileKeys};
    for (int first = 0; first < keys; first += kLanes) {
      load_rows(from, {first, lesser(first + kLanes, keys)}, problem_.head_size, staging);
      for (int i = 0; i < kLanes / 2; ++i) lookahead_.step();
      transpose_vectors(staging, problem_.head_size, columns.from(0, first));
    }
    return columns;
  }

  Matrix load_values(const TileRows& from, int keys) {
    const Matrix rows{scratch_.tile.matrix().data, pitch_for(problem_.value_size)};
    for (int first = 0; first < keys; first += kLanes) {
      load_rows(from, {first, lesser(first + kLanes, keys)}, problem_.value_size, rows.from(first));
      for (int i = 0; i < kLanes / 2; ++i) lookahead_.step();
    }
    return rows;
  }

  /// Turns one head's dot products into weights.
  void weigh(int head, Step step, Matrix tile, const SplitSums& sums) {
    const Interval keys = keys_of(step);
    const float factor = Scores(problem_, rows_.sequence, head, mask(head), scratch_.scores)
                             .make(tile, rows_.strip, keys, classify(head, step.tile));
    for (int query = 0; query < rows_.strip.queries.size(); ++query) {
      softmax_step(tile.at(query), keys.size(), factor, sums, rows_.first_of(head) + query);
    }
    TileDropout(problem_, rows_.sequence, head).draw_and_apply(tile, rows_.strip, keys);
  }

  /// One step of the online softmax for one row. Lanes past the last key may hold anything.
  static void softmax_step(float* scores, int keys, float factor, const SplitSums& sums, int row) {
    Vector largest = broadcast(-kInfinity);
    for (int key = 0; key < keys; key += kLanes) {
      const Vector scaled = counting_from(key) < keys ? load(scores + key) * factor : broadcast(-kInfinity);
      store(scores + key, scaled);
      largest = max(scaled, largest);
    }
    const float reference = sums.admit(row, largest_lane(largest));
    Vector totals{};
    for (int key = 0; key < keys; key += kLanes) {
      const Vector weights = exp(load(scores + key) - reference);
      store(scores + key, weights);
      totals += weights;
    }
    store(sums.totals(row), load(sums.totals(row)) + totals);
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

/// Merges splits into a task's results.
class SplitMerge {
 public:
  SplitMerge(const core::ForwardProblem& problem, const DecodeRows& rows)
      : problem_(problem),
        rows_(rows),
        sums_(thread_scratch<DecodeScratch>().merged.data(), rows.count(), problem.value_size) {
    sums_.clear();
    if (!problem.sinks.given()) return;
    // A sink is a first key whose value is zero.
    for (int head = rows.heads.begin; head < rows.heads.end; ++head) {
      const float sink = problem.sinks.at(rows.sequence.batch, head);
      for (int row = rows.first_of(head); row < rows.first_of(head + 1); ++row) {
        sums_.largest(row) = sink;
        *sums_.totals(row) = sink == -kInfinity ? 0 : 1;
      }
    }
  }

  void add(const SplitSums& split) const { sums_.add(split); }

  void store() const {
    const Interval queries = rows_.strip.queries;
    for (int head = rows_.heads.begin; head < rows_.heads.end; ++head) {
      const int first = rows_.first_of(head);
      apply_cache_scale(problem_.v_scale, {rows_.sequence.batch, head / problem_.group_size()},
                        sums_.values(first), queries.size(), problem_.value_size);
      for (int query = 0; query < queries.size(); ++query) {
        const float total = sums_.normalise(first + query);
        store_row_stats(problem_, rows_.sequence, head, query, sums_.largest(first + query), total);
      }
      store_rows(sums_.values(first), problem_.value_size, query_rows(problem_.out, rows_.sequence, head),
                 queries);
    }
  }

 private:
  const core::ForwardProblem& problem_;
  const DecodeRows& rows_;
  SplitSums sums_;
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

inline void merge_splits(const core::ForwardProblem& problem, const DecodeTask& task, float* kept) {
  const DecodeRows rows(problem, task);
  const SplitMerge merge(problem, rows);
  SplitSums sums(kept + task.kept_at, rows.count(), problem.value_size);
  for (int split = task.splits.begin; split < task.splits.end; ++split, sums = sums.next()) merge.add(sums);
  merge.store();
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
