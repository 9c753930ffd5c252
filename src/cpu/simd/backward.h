// The backward pass for one block of queries of one head. With P the probabilities, recomputed from stats:
//
//   dP = dO V^T    delta = rowsum(dO * O) - dLSE    dS = P * (dP - delta)
//   dV = P^T dO    dK = scale * dS^T Q              dQ = scale * dS K
//
// Dropout multiplies dP, and the P of dV. A bias's gradient is dS, and a sink's is -delta times its
// probability. The block's dQ is finished here. Its share of the other gradients is added to sums.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/masks/head_mask.h"
#include "cpu/simd/key_gradients.h"
#include "cpu/simd/scores/dropout.h"
#include "cpu/simd/scores/scores.h"
#include "cpu/simd/tile_walk.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/multiply.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/sums/broadcast_sums.h"
#include "cpu/sums/key_sums.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tensors/lookahead.h"
#include "cpu/tensors/row_stats.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"
#include "rules/delta_error.h"
#include "rules/score.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct BackwardScratch {
  QueryPanels q;
  QueryPanels grad_out;
  QueryPanels grad_q;
  QueryRows q_rows;
  QueryRows grad_out_rows;
  /// P = exp(score - row_max) * normaliser.
  PerQuery row_max;
  PerQuery normaliser;
  PerQuery delta;
  PerQuery grad_lse;
  /// Of dS, to correct delta or for a bias that is the same for all keys.
  PerQuery row_sum;
  /// Of P, to correct delta.
  PerQuery weight_sum;
  KeyRows k;
  KeyRows v;
  /// [key, query]: first dot products, then P.
  KeyRows probabilities;
  /// [key, query]: first dP, then dS.
  KeyRows grad_scores;
  /// A tile's share of dK or dV, on its way to compensated sums.
  KeyRows key_share;
  /// [channel, query] of one panel.
  Floats<std::size_t{core::kMaxHeadSize} * kPanelQueries> out;
  Floats<std::size_t{kPanelQueries} * KeyRows::kPitch> staging;
  ScoreScratch scores;
};

class Backward {
 public:
  Backward(const core::BackwardProblem& problem, const MaskSummary& masks, const QueryBlock& block, int head)
      : problem_(problem),
        sequence_(problem.sequences[block.batch]),
        block_(block.queries),
        head_(head),
        key_head_(head / problem.group_size()),
        mask_(problem, masks, sequence_, head),
        dropout_(problem, sequence_, head),
        lookahead_(problem),
        scratch_(thread_scratch<BackwardScratch>()),
        scores_(problem, sequence_, head, mask_, scratch_.scores, true) {}

  void run(const SharedSums& sums) {
    const int panels = Panel::count(block_);
    scratch_.grad_q.clear(panels, problem_.head_size);
    for (int index = 0; index < panels; ++index) start(Panel(block_, index));
    if (problem_.corrects_delta()) correct_delta();
    if (sums.sinks.given()) sums.sinks.add(sequence_, head_, 0, grad_sink());

    for_each_tile(
        [&](const Panel& panel, Interval keys) {
          dropout_.apply(probabilities(panel.offset), panel, keys);
          scores_.chain_through_function(grad_scores(panel.offset), panel, keys, sums.captured);
          add_to_grad_bias(panel, keys, sums);
          add_to_grad_q(panel, keys);
        },
        [&](Interval run, Interval keys) { add_to_key_sums(run, keys, sums.keys); });

    for (int index = 0; index < panels; ++index) {
      store_grad_q(Panel(block_, index));
      add_key_constant_gradients(Panel(block_, index), sums);
    }
  }

 private:
  Matrix q(const Panel& panel) { return scratch_.q.panel(panel.index, problem_.head_size); }
  Matrix grad_q(const Panel& panel) { return scratch_.grad_q.panel(panel.index, problem_.head_size); }
  Matrix grad_out(const Panel& panel) { return scratch_.grad_out.panel(panel.index, problem_.value_size); }
  Matrix v() { return (problem_.values_are_keys() ? scratch_.k : scratch_.v).matrix(); }
  Matrix staging() { return {scratch_.staging.data(), KeyRows::kPitch}; }

  // These start at a query's offset within the block.
  Matrix q_rows(int slot) { return scratch_.q_rows.matrix(problem_.head_size).from(slot); }
  Matrix grad_out_rows(int slot) { return scratch_.grad_out_rows.matrix(problem_.value_size).from(slot); }
  Matrix probabilities(int slot) { return scratch_.probabilities.matrix().from(0, slot); }
  Matrix grad_scores(int slot) { return scratch_.grad_scores.matrix().from(0, slot); }

  /// Calls use(panel, keys) with each tile's dS and P in place, and end(panels, keys) after a run of panels.
  template <class Use, class End>
  void for_each_tile(Use use, End end) {
    for (TileWalk walk(mask_, block_, sequence_.keys.length); walk.advance();) {
      load_keys(walk.keys());
      lookahead_.aim_at(KeyTile(problem_, sequence_, walk.next_keys()), key_head_);
      for (const Interval run : walk.panel_runs()) {
        for (int index = run.begin; index < run.end; ++index) {
          const Panel panel(block_, index);
          compute_grad_scores(panel, walk.keys(), walk.classes(panel));
          use(panel, walk.keys());
        }
        end(run, walk.keys());
      }
    }
  }

  void correct_delta() {
    for_each_tile(
        [&](const Panel& panel, Interval keys) {
          sum_over_keys(probabilities(panel.offset), panel, keys, scratch_.weight_sum);
          sum_over_keys(grad_scores(panel.offset), panel, keys, scratch_.row_sum);
        },
        [](Interval, Interval) {});
    for (int slot = 0; slot < block_.size(); ++slot) {
      const float sink_weight = sink_probabilities(slot / kLanes * kLanes)[slot % kLanes];
      scratch_.delta[slot] += rules::delta_error({scratch_.weight_sum[slot], scratch_.row_sum[slot]},
                                                 sink_weight, scratch_.delta[slot], scratch_.grad_lse[slot]);
    }
  }

  void start(const Panel& panel) {
    load_panel(query_rows(problem_.q, sequence_, head_), panel, problem_.head_size, q_rows(panel.offset),
               q(panel));
    load_panel(query_rows(problem_.grad_out, sequence_, head_), panel, problem_.value_size,
               grad_out_rows(panel.offset), grad_out(panel));
    compute_delta(panel);
    for (int lane = 0; lane < panel.lanes(); ++lane) load_stats(panel, lane);
    for (int slot = panel.offset; slot < panel.offset + panel.lanes(); slot += kLanes) {
      store(&scratch_.normaliser[slot], exp(-load(&scratch_.normaliser[slot])));
    }
  }

  /// delta = rowsum(dO * O), summed in the same order as dP, so that dS is exactly 0 where one key has P = 1.
  void compute_delta(const Panel& panel) {
    const int channels = problem_.value_size;
    const Matrix out{scratch_.out.data(), kPanelQueries};
    const Matrix grad = grad_out(panel);
    const float gain = load_out_rows(problem_, sequence_, head_, panel.queries, staging());
    rows_to_columns(staging(), panel, channels, out);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) {
      Vector delta{};
      for (int first = 0; first < channels; first += kLongestChain) {
        Vector chain{};
        for (int channel = first; channel < lesser(first + kLongestChain, channels); ++channel) {
          chain = multiply_add(load(out.at(channel, lane)), load(grad.at(channel, lane)), chain);
        }
        delta += chain;
      }
      store(&scratch_.delta[panel.offset + lane], delta * gain);
    }
  }

  /// Leaves the log-sum in `normaliser`.
  void load_stats(const Panel& panel, int lane) {
    const int query = panel.queries.begin + lane;
    const int slot = panel.offset + lane;
    scratch_.grad_lse[slot] = scratch_.row_sum[slot] = scratch_.weight_sum[slot] = 0;
    if (query >= panel.queries.end) return silence(panel, lane);

    const SavedStats saved = load_row_stats(problem_, sequence_, head_, query);
    if (saved.is_empty()) return silence(panel, lane);

    scratch_.row_max[slot] = saved.row_max;
    scratch_.normaliser[slot] = saved.log_sum;
    scratch_.grad_lse[slot] = saved.grad_lse;
    scratch_.delta[slot] -= saved.grad_lse;
  }

  /// Makes a lane that sees no key add exactly nothing, even if its inputs are NaN.
  void silence(const Panel& panel, int lane) {
    const int slot = panel.offset + lane;
    scratch_.row_max[slot] = kInfinity;
    scratch_.normaliser[slot] = 0;
    scratch_.delta[slot] = 0;
    std::fill_n(q_rows(slot).data, problem_.head_size, 0.F);
    std::fill_n(grad_out_rows(slot).data, problem_.value_size, 0.F);
    for (int channel = 0; channel < problem_.head_size; ++channel) *q(panel).at(channel, lane) = 0;
    for (int channel = 0; channel < problem_.value_size; ++channel) *grad_out(panel).at(channel, lane) = 0;
  }

  /// For one vector of queries.
  [[nodiscard]] Vector sink_probabilities(int slot) const {
    if (!problem_.sinks.given()) return Vector{};
    const float sink = problem_.sinks.at(sequence_.batch, head_);
    return exp(sink - load(&scratch_.row_max[slot])) * load(&scratch_.normaliser[slot]);
  }

  [[nodiscard]] float grad_sink() const {
    Vector sums{};
    for (int slot = 0; slot < block_.size(); slot += kLanes)
      sums -= sink_probabilities(slot) * load(&scratch_.delta[slot]);
    return sum_of_lanes(sums);
  }

  void load_keys(Interval keys) {
    const KeyTile tile(problem_, sequence_, keys);
    load_rows(tile.k(key_head_), tile.rows(), problem_.head_size, scratch_.k.matrix());
    if (!problem_.values_are_keys()) load_rows(tile.v(key_head_), tile.rows(), problem_.value_size, v());
  }

  /// Leaves the panel's dS and P behind.
  void compute_grad_scores(const Panel& panel, Interval keys, TileClasses classes) {
    // S^T = K Q^T
    multiply(Upright(scratch_.k.matrix()), q(panel),
             {.rows = keys.size(), .depth = problem_.head_size, .columns = panel.lanes()},
             Assign{probabilities(panel.offset)}, lookahead_);
    // dP^T = V dO^T
    multiply(Upright(v()), grad_out(panel),
             {.rows = keys.size(), .depth = problem_.value_size, .columns = panel.lanes()},
             Assign{grad_scores(panel.offset)}, lookahead_);
    const float factor = scores_.make(probabilities(panel.offset), panel, keys, classes);
    dropout_.draw(panel, keys);
    dropout_.apply(grad_scores(panel.offset), panel, keys);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes)
      softmax_gradient(panel.offset + lane, keys, factor);
  }

  void add_to_grad_bias(const Panel& panel, Interval keys, const SharedSums& sums) {
    const Matrix tile = grad_scores(panel.offset);
    for (int bias = 0; bias < 2; ++bias) {
      if (sums.bias[bias].given() && !is_key_constant(problem_, bias))
        scratch_.scores.tensors.add(tile, panel, keys, sums.bias[bias], sequence_, head_);
    }
    if (is_key_constant(problem_, 0) || is_key_constant(problem_, 1))
      sum_over_keys(tile, panel, keys, scratch_.row_sum);
  }

  static void sum_over_keys(Matrix tile, const Panel& panel, Interval keys, PerQuery& totals) {
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) {
      Vector sum{};
      for (int row = 0; row < keys.size(); ++row) sum += load(tile.at(row, lane));
      float* total = &totals[panel.offset + lane];
      store(total, load(total) + sum);
    }
  }

  void add_key_constant_gradients(const Panel& panel, const SharedSums& sums) {
    for (int bias = 0; bias < 2; ++bias) {
      if (!sums.bias[bias].given() || !is_key_constant(problem_, bias)) continue;
      const Matrix row = grad_scores(panel.offset);
      for (int lane = 0; lane < panel.lanes(); lane += kLanes)
        store(row.at(0, lane), sink_probabilities(panel.offset + lane));
      for (int lane = 0; lane < panel.lanes(); ++lane) {
        const int slot = panel.offset + lane;
        float& value = *row.at(0, lane);
        value = rules::key_constant_gradient(value, scratch_.delta[slot], scratch_.grad_lse[slot],
                                             scratch_.row_sum[slot]);
      }
      scratch_.scores.tensors.add(row, panel, {0, 1}, sums.bias[bias], sequence_, head_);
    }
  }

  /// Leaves the gradients of the dot products in place of dS, for add_to_key_sums.
  void add_to_grad_q(const Panel& panel, Interval keys) {
    scores_.chain_to_dots(grad_scores(panel.offset), panel, keys);
    // dQ^T += K^T dS^T
    multiply(Transposed(scratch_.k.matrix()), grad_scores(panel.offset),
             {.rows = problem_.head_size, .depth = keys.size(), .columns = panel.lanes()}, Add{grad_q(panel)},
             lookahead_);
  }

  /// P = exp(S - LSE) and dS = P * (dP - delta), in place, for one vector of queries.
  void softmax_gradient(int slot, Interval keys, float factor) {
    const Matrix scores = probabilities(slot);
    const Matrix grads = grad_scores(slot);
    const Vector row_max = load(&scratch_.row_max[slot]);
    const Vector normaliser = load(&scratch_.normaliser[slot]);
    const Vector delta = load(&scratch_.delta[slot]);

    for (int row = 0; row < keys.size(); ++row) {
      const Vector probability = exp(load(scores.at(row)) * factor - row_max) * normaliser;
      store(grads.at(row), probability * (load(grads.at(row)) - delta));
      store(scores.at(row), probability);
    }
  }

  void add_to_key_sums(Interval panels, Interval keys, const KeySums& sums) {
    const int first = panels.begin * kPanelQueries;
    const int queries = lesser(panels.end * kPanelQueries, block_.size()) - first;
    const auto add = [&](Matrix weights, Matrix rows, int channels, Matrix to) {
      const Shape shape{.rows = keys.size(), .depth = queries, .columns = channels};
      if (sums.to_errors() == 0) return multiply(Upright(weights), rows, shape, Add{to}, lookahead_);
      const Matrix share = scratch_.key_share.matrix();
      multiply(Upright(weights), rows, shape, Assign{share}, lookahead_);
      for (int row = 0; row < keys.size(); ++row) add_to_key_row(sums, to.at(row), share.at(row), channels);
    };
    // dV += P^T dO
    add(probabilities(first), grad_out_rows(first), problem_.value_size,
        {sums.grad_v(keys.begin), sums.pitch()});
    // dK += dS^T Q
    add(grad_scores(first), q_rows(first), problem_.head_size, {sums.grad_k(keys.begin), sums.pitch()});
  }

  void store_grad_q(const Panel& panel) {
    const Matrix sums = grad_q(panel);
    const int channels = problem_.head_size;
    const float scale = problem_.score.scale;
    for (float* at = sums.at(0); at < sums.at(channels); at += kLanes) store(at, load(at) * scale);
    transpose(sums, channels, panel.queries.size(), staging());
    store_rows(staging(), channels, query_rows(problem_.grad_q, sequence_, head_), panel.queries);
  }

  const core::BackwardProblem& problem_;
  rules::Sequence sequence_;
  Interval block_;
  int head_;
  int key_head_;
  HeadMask mask_;
  TileDropout dropout_;
  Lookahead lookahead_;
  BackwardScratch& scratch_;
  Scores scores_;
};

inline void backward(const core::BackwardProblem& problem, const MaskSummary& masks, const QueryBlock& block,
                     int head, const SharedSums& sums) {
  Backward(problem, masks, block, head).run(sums);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
