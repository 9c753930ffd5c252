// The backward pass under key_indices, for some heads of one query at a time. The equations are those of
// simd/backward.h. dK and dV are summed over the heads in a tile, whose rows are then added to their keys'
// sums.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "core/problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/indexed/named_keys.h"
#include "cpu/simd/indexed/named_scores.h"
#include "cpu/simd/key_gradients.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/multiply.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/sums/broadcast_sums.h"
#include "cpu/sums/head_sums.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/lookahead.h"
#include "cpu/tensors/row_stats.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"
#include "rules/delta_error.h"
#include "rules/score.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct IndexedBackwardScratch {
  HeadTile q;
  HeadTile grad_out;
  HeadTile grad_q;
  /// First dot products, then P.
  HeadTile probabilities;
  /// First dP, then dS.
  HeadTile grad_scores;
  /// A tile's share of dK or dV, or else a row of O.
  KeyRows staging;
  Floats<kTileKeys> derivatives;
  NamedKeyScratch keys;
};

class IndexedBackward {
 public:
  IndexedBackward(const core::BackwardProblem& problem, int batch, Interval heads,
                  std::span<const SharedSums> sums)
      : problem_(problem),
        sequence_(problem.sequences[batch]),
        heads_(heads),
        sums_(sums),
        idle_(problem),
        scratch_(thread_scratch<IndexedBackwardScratch>()) {}

  void run(int query) {
    query_ = query;
    for (int row = 0; row < heads_.size(); ++row) start(row);
    if (problem_.corrects_delta()) correct_delta();
    for (NamedKeys named = named_keys(); named.advance();) step(named);
    for (int row = 0; row < heads_.size(); ++row) finish(row);
  }

 private:
  /// One head's. The defaults make a row that sees no key add nothing.
  struct Terms {
    /// P = exp(score - row_max) * normaliser
    float row_max = kInfinity;
    float normaliser = 0;
    float delta = 0;
    float grad_lse = 0;
    rules::RowTotals totals{};
  };

  Matrix q() { return scratch_.q.matrix(); }
  Matrix grad_out() { return scratch_.grad_out.matrix(); }
  Matrix grad_q() { return scratch_.grad_q.matrix(); }
  Matrix probabilities() { return scratch_.probabilities.matrix(); }
  Matrix grad_scores() { return scratch_.grad_scores.matrix(); }
  Matrix staging() { return scratch_.staging.matrix(); }
  [[nodiscard]] Interval own_row() const { return {query_, query_ + 1}; }

  void start(int row) {
    const int head = heads_.begin + row;
    std::fill_n(grad_q().at(row), round_up(problem_.head_size, kLanes), 0.F);
    const SavedStats saved = load_row_stats(problem_, sequence_, head, query_);
    if (saved.is_empty()) {
      terms_[row] = {};
      std::fill_n(q().at(row), problem_.head_size, 0.F);
      std::fill_n(grad_out().at(row), problem_.value_size, 0.F);
      return;
    }
    load_rows(query_rows(problem_.q, sequence_, head), own_row(), problem_.head_size, q().from(row));
    load_rows(query_rows(problem_.grad_out, sequence_, head), own_row(), problem_.value_size,
              grad_out().from(row));
    const float gain = load_out_rows(problem_, sequence_, head, own_row(), staging());
    terms_[row] = {.row_max = saved.row_max,
                   .normaliser = exp(broadcast(-saved.log_sum))[0],
                   .delta = dot(grad_out().at(row), staging().at(0)) * gain - saved.grad_lse,
                   .grad_lse = saved.grad_lse};
  }

  /// dO . O, summed in the same order as dP, so that dS is exactly 0 where one key has P = 1.
  [[nodiscard]] float dot(const float* grad, const float* out) const {
    float sum = 0;
    for (int first = 0; first < problem_.value_size; first += kLongestChain) {
      Vector chain{};
      for (int channel = first; channel < lesser(first + kLongestChain, problem_.value_size); ++channel)
        chain = multiply_add(broadcast(grad[channel]), broadcast(out[channel]), chain);
      sum += chain[0];
    }
    return sum;
  }

  NamedKeys named_keys() {
    return {problem_, sequence_, query_, heads_.begin / problem_.group_size(), scratch_.keys};
  }

  [[nodiscard]] NamedScores scores_of(int row, const NamedKeys& named) const {
    return {problem_, sequence_, heads_.begin + row, query_, named.keys()};
  }

  [[nodiscard]] float sink_weight(int row) const {
    const float sink =
        problem_.sinks.given() ? problem_.sinks.at(sequence_.batch, heads_.begin + row) : -kInfinity;
    return exp(broadcast(sink - terms_[row].row_max))[0] * terms_[row].normaliser;
  }

  void correct_delta() {
    for (NamedKeys named = named_keys(); named.advance();) {
      compute_products(named);
      for (int row = 0; row < heads_.size(); ++row) {
        compute_grad_scores(row, named);
        const float* const weights = probabilities().at(row);
        terms_[row].totals.weight += std::reduce(weights, weights + named.count());
      }
    }
    for (int row = 0; row < heads_.size(); ++row) {
      Terms& terms = terms_[row];
      terms.delta += rules::delta_error(terms.totals, sink_weight(row), terms.delta, terms.grad_lse);
    }
  }

  void compute_products(const NamedKeys& named) {
    const int heads = heads_.size();
    const int keys = named.count();
    // S = Q K^T
    multiply(Upright(q()), named.k_columns(), {.rows = heads, .depth = problem_.head_size, .columns = keys},
             Assign{probabilities()}, idle_);
    // dP = dO V^T
    multiply(Upright(grad_out()), named.make_v_columns(),
             {.rows = heads, .depth = problem_.value_size, .columns = keys}, Assign{grad_scores()}, idle_);
  }

  void step(const NamedKeys& named) {
    const int heads = heads_.size();
    const int keys = named.count();
    compute_products(named);
    for (int row = 0; row < heads; ++row) {
      compute_grad_scores(row, named);
      scores_of(row, named).drop(probabilities().at(row));
      chain_to_dots(row, named);
    }
    // dQ += dS K
    multiply(Upright(grad_scores()), named.k(), {.rows = heads, .depth = keys, .columns = problem_.head_size},
             Add{grad_q()}, idle_);
    add_to_keys(grad_scores(), q(), problem_.head_size, &KeySums::grad_k, named.keys());  // dK += dS^T Q
    add_to_keys(probabilities(), grad_out(), problem_.value_size, &KeySums::grad_v,
                named.keys());  // dV += P^T dO
  }

  /// Leaves a head's dS and P behind.
  void compute_grad_scores(int row, const NamedKeys& named) {
    const NamedScores scores = scores_of(row, named);
    const int count = named.count();
    Terms& terms = terms_[row];
    float* const weights = probabilities().at(row);
    float* const grads = grad_scores().at(row);
    scores.make(weights, scratch_.derivatives.data(), true);
    scores.drop(grads);
    for (int first = 0; first < count; first += kLanes) {
      // P = exp(S - LSE), for each time that a key is named
      const Vector p =
          exp(load(weights + first) - terms.row_max) * terms.normaliser * load(named.repeats() + first);
      const Vector grad = p * (load(grads + first) - terms.delta);  // dS = P * (dP - delta)
      store(weights + first, p);
      store(grads + first, grad);
      terms.totals.gradient += sum_of_lanes(counting_from(first) < count ? grad : Vector{});
    }
  }

  /// Leaves the gradients of the dot products, but for the scale, in place of the dS last computed.
  void chain_to_dots(int row, const NamedKeys& named) {
    const NamedScores scores = scores_of(row, named);
    float* const grads = grad_scores().at(row);
    scores.chain_through_function(grads, sums_[row].captured);
    for (int bias = 0; bias < 2; ++bias) {
      const HeadSums& sums = sums_[row].bias[bias];
      if (sums.given() && !is_key_constant(problem_, bias)) scores.add_to(sums, grads);
    }
    for (int first = 0; first < named.count(); first += kLanes)
      store(grads + first, load(grads + first) * load(&scratch_.derivatives[first]));
  }

  void add_to_keys(Matrix weights, Matrix vectors, int channels, float* (KeySums::*row_of)(int) const,
                   std::span<const int> keys) {
    multiply(Transposed(weights), vectors,
             {.rows = static_cast<int>(keys.size()), .depth = heads_.size(), .columns = channels},
             Assign{staging()}, idle_);
    const KeySums& all = sums_.front().keys;
    for (int row = 0; const int key : keys)
      add_to_key_row(all, (all.*row_of)(key), staging().at(row++), channels);
  }

  void finish(int row) {
    const int head = heads_.begin + row;
    for (float& value : std::span(grad_q().at(row), problem_.head_size)) value *= problem_.score.scale;
    store_rows(grad_q().from(row), problem_.head_size, query_rows(problem_.grad_q, sequence_, head),
               own_row());

    const Terms& terms = terms_[row];
    const SharedSums& sums = sums_[row];
    const float sink = sink_weight(row);
    if (sums.sinks.given()) sums.sinks.add(sequence_, head, 0, -sink * terms.delta);
    for (int bias = 0; bias < 2; ++bias) {
      if (!sums.bias[bias].given() || !is_key_constant(problem_, bias)) continue;
      sums.bias[bias].add(
          sequence_, head, query_,
          rules::key_constant_gradient(sink, terms.delta, terms.grad_lse, terms.totals.gradient));
    }
  }

  const core::BackwardProblem& problem_;
  rules::Sequence sequence_;
  Interval heads_;
  std::span<const SharedSums> sums_;
  /// Where the next tile's keys lie is not known in time to prefetch them.
  Lookahead idle_;
  IndexedBackwardScratch& scratch_;
  int query_ = 0;
  std::array<Terms, kIndexedHeads> terms_;
};

inline void indexed_backward(const core::BackwardProblem& problem, int batch, Interval queries,
                             Interval heads, std::span<const SharedSums> sums) {
  IndexedBackward pass(problem, batch, heads, sums);
  for (int query = queries.begin; query < queries.end; ++query) pass.run(query);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
