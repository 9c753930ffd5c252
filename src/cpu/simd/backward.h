// The backward pass for one block of queries of one head. With P the probabilities, recomputed from stats:
//
//   dP = dO V^T    delta = rowsum(dO * O) - dLSE    dS = P * (dP - delta)
//   dV = P^T dO    dK = scale * dS^T Q              dQ = scale * dS K
//
// The block's dQ is finished here. Its share of dK and dV is added to sums that belong to the calling thread.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cpu/head_rows.h"
#include "cpu/key_sums.h"
#include "cpu/lookahead.h"
#include "cpu/parallel.h"
#include "cpu/simd/lane_rules.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/tile_walk.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vector.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct BackwardScratch {
  QueryPanels q;
  QueryPanels grad_out;
  QueryPanels grad_q;
  QueryRows q_rows;
  QueryRows grad_out_rows;
  /// P = exp(score - reference) * normaliser.
  PerQuery reference;
  PerQuery normaliser;
  PerQuery delta;
  KeyRows k;
  KeyRows v;
  /// [key, query]: first dot products, then P.
  KeyRows probabilities;
  /// [key, query]: first dP, then dS.
  KeyRows grad_scores;
  /// [channel, query] of one panel.
  Floats<std::size_t{core::kMaxHeadSize} * kPanelQueries> out;
  Floats<std::size_t{kPanelQueries} * KeyRows::kPitch> staging;
};

template <class Rules>
class Backward {
 public:
  Backward(const core::BackwardProblem& problem, const QueryBlock& block, int head)
      : problem_(problem),
        sequence_(problem.sequences[block.batch]),
        block_(block.queries),
        head_(head),
        key_head_(head / problem.group_size()),
        rules_(problem, sequence_, head),
        lookahead_(problem, sequence_, key_head_),
        scratch_(thread_scratch<BackwardScratch>()) {}

  void run(const KeySums& sums) {
    const int panels = Panel::count(block_);
    scratch_.grad_q.clear(panels, problem_.head_size);
    for (int index = 0; index < panels; ++index) start(Panel(block_, index));

    for (TileWalk walk(rules_.mask, block_, sequence_.keys.length); walk.advance();) {
      load_keys(walk.keys());
      lookahead_.aim_at(walk.next_keys());
      for (int index = walk.panels().begin; index < walk.panels().end; ++index) {
        const Panel panel(block_, index);
        add_to_grad_q(panel, walk.keys(), walk.partial(panel));
      }
      add_to_key_sums(walk.panels(), walk.keys(), sums);
    }

    for (int index = 0; index < panels; ++index) store_grad_q(Panel(block_, index));
  }

 private:
  Matrix q(const Panel& panel) { return scratch_.q.panel(panel.index, problem_.head_size); }
  Matrix grad_q(const Panel& panel) { return scratch_.grad_q.panel(panel.index, problem_.head_size); }
  Matrix grad_out(const Panel& panel) { return scratch_.grad_out.panel(panel.index, problem_.value_size); }
  Matrix staging() { return {scratch_.staging.data(), KeyRows::kPitch}; }

  // These start at a query's offset within the block.
  Matrix q_rows(int slot) { return scratch_.q_rows.matrix(problem_.head_size).from(slot); }
  Matrix grad_out_rows(int slot) { return scratch_.grad_out_rows.matrix(problem_.value_size).from(slot); }
  Matrix probabilities(int slot) { return scratch_.probabilities.matrix().from(0, slot); }
  Matrix grad_scores(int slot) { return scratch_.grad_scores.matrix().from(0, slot); }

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

  /// Sums in the same order as dP, so that dS is exactly 0 where one key has all the weight.
  void compute_delta(const Panel& panel) {
    const int channels = problem_.value_size;
    const Matrix out{scratch_.out.data(), kPanelQueries};
    const Matrix grad = grad_out(panel);
    load_panel(query_rows(problem_.out, sequence_, head_), panel, channels, staging(), out);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) {
      Vector delta{};
      for (int first = 0; first < channels; first += kLongestChain) {
        Vector chain{};
        for (int channel = first; channel < lesser(first + kLongestChain, channels); ++channel) {
          chain = multiply_add(load(out.at(channel, lane)), load(grad.at(channel, lane)), chain);
        }
        delta += chain;
      }
      store(&scratch_.delta[panel.offset + lane], delta);
    }
  }

  /// Leaves the log-sum in `normaliser`.
  void load_stats(const Panel& panel, int lane) {
    const int query = panel.queries.begin + lane;
    const int slot = panel.offset + lane;
    if (query >= panel.queries.end) return silence(panel, lane);

    const InputHead stats = query_rows(problem_.stats, sequence_, head_);
    const InputHead lse = query_rows(problem_.lse, sequence_, head_);
    const float reference = *(stats.given() ? stats : lse).at<const float>(query);
    const float log_sum = stats.given() ? *stats.at<const float>(query, 1) : 0;
    if (reference + log_sum == -kInfinity) return silence(panel, lane);

    scratch_.reference[slot] = reference;
    scratch_.normaliser[slot] = log_sum;
    const InputHead grad_lse = query_rows(problem_.grad_lse, sequence_, head_);
    if (grad_lse.given()) scratch_.delta[slot] -= *grad_lse.at<const float>(query);
  }

  /// Makes a lane that sees no key add exactly nothing, even if its inputs are NaN.
  void silence(const Panel& panel, int lane) {
    const int slot = panel.offset + lane;
    scratch_.reference[slot] = kInfinity;
    scratch_.normaliser[slot] = 0;
    scratch_.delta[slot] = 0;
    std::fill_n(q_rows(slot).data, problem_.head_size, 0.F);
    std::fill_n(grad_out_rows(slot).data, problem_.value_size, 0.F);
    for (int channel = 0; channel < problem_.value_size; ++channel) *grad_out(panel).at(channel, lane) = 0;
  }

  void load_keys(Interval keys) {
    load_rows(key_rows(problem_.k, sequence_, key_head_), keys, problem_.head_size, scratch_.k.matrix());
    load_rows(key_rows(problem_.v, sequence_, key_head_), keys, problem_.value_size, scratch_.v.matrix());
  }

  /// Leaves the panel's P and dS behind for add_to_key_sums.
  void add_to_grad_q(const Panel& panel, Interval keys, bool partial) {
    multiply(Upright(scratch_.k.matrix()), q(panel),
             {.rows = keys.size(), .depth = problem_.head_size, .columns = panel.lanes()},
             Assign{probabilities(panel.offset)}, lookahead_);
    multiply(Upright(scratch_.v.matrix()), grad_out(panel),
             {.rows = keys.size(), .depth = problem_.value_size, .columns = panel.lanes()},
             Assign{grad_scores(panel.offset)}, lookahead_);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes) softmax_gradient(panel, lane, keys, partial);
    multiply(Transposed(scratch_.k.matrix()), grad_scores(panel.offset),
             {.rows = problem_.head_size, .depth = keys.size(), .columns = panel.lanes()}, Add{grad_q(panel)},
             lookahead_);
  }

  /// Turns dot products into P, and dP into dS, for one vector of queries.
  void softmax_gradient(const Panel& panel, int lane, Interval keys, bool partial) {
    const Rules rules = rules_;  // A copy can stay in registers while the loop writes to memory.
    const int query = panel.queries.begin + lane;
    const int slot = panel.offset + lane;
    const Matrix dots = probabilities(slot);
    const Matrix grads = grad_scores(slot);
    const Vector reference = load(&scratch_.reference[slot]);
    const Vector normaliser = load(&scratch_.normaliser[slot]);
    const Vector delta = load(&scratch_.delta[slot]);

    for (int row = 0; row < keys.size(); ++row) {
      const int key = keys.begin + row;
      const Vector probability =
          exp(scores_of(rules, dots.at(row), query, key, partial) - reference) * normaliser;
      const Vector kept = dropout_factors(rules, query, key);
      const Vector grad_score = probability * (load(grads.at(row)) * kept - delta);
      store(grads.at(row), grad_score * slopes_of(rules, dots.at(row)));
      store(dots.at(row), probability * kept);
    }
  }

  void add_to_key_sums(Interval panels, Interval keys, const KeySums& sums) {
    if (panels.size() == 0) return;
    const int first = panels.begin * kPanelQueries;
    const int queries = lesser(panels.end * kPanelQueries, block_.size()) - first;
    multiply(Upright(probabilities(first)), grad_out_rows(first),
             {.rows = keys.size(), .depth = queries, .columns = problem_.value_size},
             Add{{sums.grad_v(keys.begin), sums.pitch()}}, lookahead_);
    multiply(Upright(grad_scores(first)), q_rows(first),
             {.rows = keys.size(), .depth = queries, .columns = problem_.head_size},
             Add{{sums.grad_k(keys.begin), sums.pitch()}}, lookahead_);
  }

  void store_grad_q(const Panel& panel) {
    const Matrix sums = grad_q(panel);
    const int channels = problem_.head_size;
    const float scale = problem_.score.scale;
    for (float* at = sums.at(0); at < sums.at(channels); at += kLanes) store(at, load(at) * scale);
    store_panel(sums, staging(), channels, query_rows(problem_.grad_q, sequence_, head_), panel);
  }

  const core::BackwardProblem& problem_;
  rules::Sequence sequence_;
  Interval block_;
  int head_;
  int key_head_;
  Rules rules_;
  Lookahead lookahead_;
  BackwardScratch& scratch_;
};

template <class Rules>
void backward(const core::BackwardProblem& problem, const QueryBlock& block, int head, const KeySums& sums) {
  Backward<Rules>(problem, block, head).run(sums);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
