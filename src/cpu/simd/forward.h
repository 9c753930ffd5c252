// The forward pass for one block of queries of one head.
#pragma once

#include <algorithm>
#include <array>

#include "core/problem.h"
#include "cpu/masks/head_mask.h"
#include "cpu/simd/online_softmax.h"
#include "cpu/simd/scores/dropout.h"
#include "cpu/simd/scores/scores.h"
#include "cpu/simd/tile_walk.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/multiply.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tensors/lookahead.h"
#include "cpu/tensors/row_stats.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// The online softmax's m, l and O over some of the keys. O is not yet divided by l.
struct BlockSums {
  PerQuery row_max;
  PerQuery row_sum;
  QueryPanels out;
};

struct ForwardScratch {
  QueryPanels q;
  /// Of the split that each panel is in, and of all before that; see cpu/tiling.h.
  BlockSums split;
  BlockSums merged;
  /// The same as the merged m, but for the sink.
  PerQuery largest_score;
  /// exp(m_before - m), for the current tile.
  PerQuery rescale;
  KeyRows k;
  KeyRows v;
  /// First dot products, then S, then P.
  PanelTile p;
  Floats<std::size_t{kPanelQueries} * KeyRows::kPitch> staging;
  ScoreScratch scores;
};

class Forward {
 public:
  Forward(const core::ForwardProblem& problem, const MaskSummary& masks, const QueryBlock& block, int head)
      : problem_(problem),
        sequence_(problem.sequences[block.batch]),
        block_(block.queries),
        head_(head),
        key_head_(head / problem.group_size()),
        mask_(problem, masks, sequence_, head),
        dropout_(problem, sequence_, head),
        lookahead_(problem),
        scratch_(thread_scratch<ForwardScratch>()),
        scores_(problem, sequence_, head, mask_, scratch_.scores) {}

  void run() {
    const int panels = Panel::count(block_);
    scratch_.split.out.clear(panels, problem_.value_size);
    scratch_.merged.out.clear(panels, problem_.value_size);
    open_splits_.fill(kNoSplit);
    for (int index = 0; index < panels; ++index) start(Panel(block_, index));

    for (TileWalk walk(mask_, block_, sequence_.keys.length); walk.advance();) {
      load_keys(walk.keys());
      lookahead_.aim_at(KeyTile(problem_, sequence_, walk.next_keys()), key_head_);
      for (const Interval run : walk.panel_runs()) {
        for (int index = run.begin; index < run.end; ++index) {
          const Panel panel(block_, index);
          move_to_split(panel, split_of(walk.keys().begin / kTileKeys));
          attend(panel, walk.keys(), walk.classes(panel));
        }
      }
    }

    for (int index = 0; index < panels; ++index) {
      move_to_split(Panel(block_, index), kNoSplit);
      store_out(Panel(block_, index));
      store_stats(Panel(block_, index));
    }
  }

 private:
  static constexpr int kNoSplit = -1;

  [[nodiscard]] Group group() const { return {sequence_.batch, key_head_}; }
  Matrix q(const Panel& panel) { return scratch_.q.panel(panel.index, problem_.head_size); }
  Matrix out(BlockSums& sums, const Panel& panel) { return sums.out.panel(panel.index, problem_.value_size); }
  Matrix v() { return (problem_.values_are_keys() ? scratch_.k : scratch_.v).matrix(); }
  Matrix p() { return scratch_.p.matrix(); }
  Matrix staging() { return {scratch_.staging.data(), KeyRows::kPitch}; }

  void start(const Panel& panel) {
    load_queries(problem_, sequence_, head_, panel.queries, staging());
    rows_to_columns(staging(), panel, problem_.head_size, q(panel));
    apply_cache_scale(problem_.k_scale, group(), q(panel), problem_.head_size, panel.lanes());
    // A sink is a first key whose value is zero.
    const float sink = problem_.sinks.given() ? problem_.sinks.at(sequence_.batch, head_) : -kInfinity;
    std::fill_n(&scratch_.merged.row_max[panel.offset], kPanelQueries, sink);
    std::fill_n(&scratch_.largest_score[panel.offset], kPanelQueries, -kInfinity);
    std::fill_n(&scratch_.merged.row_sum[panel.offset], kPanelQueries, sink == -kInfinity ? 0.F : 1.F);
  }

  void move_to_split(const Panel& panel, int split) {
    int& open = open_splits_[panel.index];
    if (open == split) return;
    if (open != kNoSplit) {
      for (int lane = 0; lane < panel.lanes(); lane += kLanes) merge_split(panel, lane);
    }
    open = split;
    std::fill_n(&scratch_.split.row_max[panel.offset], kPanelQueries, -kInfinity);
    std::fill_n(&scratch_.split.row_sum[panel.offset], kPanelQueries, 0.F);
  }

  /// For one vector of queries. It leaves the split's O zero.
  void merge_split(const Panel& panel, int lane) {
    BlockSums& all = scratch_.merged;
    BlockSums& split = scratch_.split;
    const int slot = panel.offset + lane;
    const MergeWeights merged(load(&all.row_max[slot]), load(&split.row_max[slot]));
    store(&all.row_max[slot], merged.row_max());
    store(&scratch_.largest_score[slot],
          max(load(&split.row_max[slot]), load(&scratch_.largest_score[slot])));
    store(&all.row_sum[slot], merged(load(&all.row_sum[slot]), load(&split.row_sum[slot])));
    const Matrix to = out(all, panel).from(0, lane);
    const Matrix from = out(split, panel).from(0, lane);
    for (int channel = 0, channels = problem_.value_size; channel < channels; ++channel) {
      store(to.at(channel), merged(load(to.at(channel)), load(from.at(channel))));
      store(from.at(channel), Vector{});
    }
  }

  void load_keys(Interval keys) {
    const KeyTile tile(problem_, sequence_, keys);
    load_rows(tile.k(key_head_), tile.rows(), problem_.head_size, scratch_.k.matrix());
    if (!problem_.values_are_keys()) load_rows(tile.v(key_head_), tile.rows(), problem_.value_size, v());
  }

  void attend(const Panel& panel, Interval keys, TileClasses classes) {
    // S^T = K Q^T
    multiply(Upright(scratch_.k.matrix()), q(panel),
             {.rows = keys.size(), .depth = problem_.head_size, .columns = panel.lanes()}, Assign{p()},
             lookahead_);
    const float factor = scores_.make(p(), panel, keys, classes);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) softmax_step(panel, lane, keys, factor);
    dropout_.draw(panel, keys);
    dropout_.apply(p(), panel, keys);
    // O^T = exp(m_before - m) * O^T + V^T P^T
    multiply(Transposed(v()), p(),
             {.rows = problem_.value_size, .depth = keys.size(), .columns = panel.lanes()},
             RescaleAndAdd{out(scratch_.split, panel), &scratch_.rescale[panel.offset]}, lookahead_);
  }

  /// One step of the online softmax for one vector of queries: P = exp(S - m), l = exp(m_before - m) * l +
  /// sum(P).
  void softmax_step(const Panel& panel, int lane, Interval keys, float factor) {
    const Matrix column = p().from(0, lane);
    const int slot = panel.offset + lane;

    BlockSums& sums = scratch_.split;
    const Vector earlier = load(&sums.row_max[slot]);
    Vector largest = earlier;
    for (int row = 0; row < keys.size(); ++row) {
      const Vector scores = load(column.at(row)) * factor;
      store(column.at(row), scores);
      largest = max(scores, largest);
    }

    const BelowRowMax below_max(largest);
    std::array<Vector, kLanes> totals{};
    for (int row = 0; row < keys.size(); ++row) {
      const Vector probability = below_max(load(column.at(row)));
      totals[row % kLanes] += probability;
      store(column.at(row), probability);
    }

    const Vector rescale = below_max(earlier);
    store(&scratch_.rescale[slot], rescale);
    store(&sums.row_max[slot], largest);
    store(&sums.row_sum[slot], multiply_add(load(&sums.row_sum[slot]), rescale, sum_like_lanes(totals)));
  }

  /// O /= l
  void store_out(const Panel& panel) {
    const Matrix sums = out(scratch_.merged, panel);
    const int channels = problem_.value_size;
    apply_cache_scale(problem_.v_scale, group(), sums, channels, panel.lanes());
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) {
      const Vector total = load(&scratch_.merged.row_sum[panel.offset + lane]);
      for (int channel = 0; channel < channels; ++channel) {
        store(sums.at(channel, lane), total == 0 ? Vector{} : load(sums.at(channel, lane)) / total);
      }
    }
    transpose(sums, channels, panel.queries.size(), staging());
    store_out_rows(staging(), problem_, sequence_, head_, panel.queries);
  }

  void store_stats(const Panel& panel) {
    for (int query = panel.queries.begin; query < panel.queries.end; ++query) {
      const int slot = query - block_.begin;
      store_row_stats(
          problem_, sequence_, head_, query,
          {scratch_.merged.row_max[slot], scratch_.merged.row_sum[slot], scratch_.largest_score[slot]});
    }
  }

  const core::ForwardProblem& problem_;
  rules::Sequence sequence_;
  Interval block_;
  int head_;
  int key_head_;
  HeadMask mask_;
  TileDropout dropout_;
  Lookahead lookahead_;
  ForwardScratch& scratch_;
  Scores scores_;
  std::array<int, kMaxPanels> open_splits_{};
};

inline void forward(const core::ForwardProblem& problem, const MaskSummary& masks, const QueryBlock& block,
                    int head) {
  Forward(problem, masks, block, head).run();
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
