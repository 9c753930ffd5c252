// Score terms, biases, masks and dropout for one head of one query, whose keys may lie anywhere.
#pragma once

#include <cstring>
#include <span>

#include "core/problem.h"
#include "cpu/functions/tile_functions.h"
#include "cpu/simd/scores/score_math.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/sums/head_sums.h"
#include "cpu/tensors/broadcast.h"
#include "cpu/tensors/elements.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/threads/parallel.h"
#include "rules/dropout.h"
#include "rules/mask.h"
#include "rules/score.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

class NamedScores {
 public:
  NamedScores(const core::Problem& problem, const rules::Sequence& sequence, int head, int query,
              std::span<const int> keys)
      : problem_(problem), sequence_(sequence), head_(head), query_(query), keys_(keys) {}

  /// Turns a row of dot products into scores, with -inf where a key is hidden. `derivatives` gets each
  /// dS / d(scale * q.k), before the score function.
  void make(float* row, float* derivatives, bool is_backward = false) const {
    apply_terms(row, derivatives);
    for (const core::InputBroadcast& bias : problem_.bias) {
      if (bias.given) add_bias(bias, row);
    }
    if (problem_.has(Features::score_function)) functions().modify(problem_, grid(), {row}, is_backward);
    if (!problem_.is_sparse()) return;
    const i64* shown = nullptr;
    if (problem_.has(Features::mask_function))
      shown = functions().evaluate_mask(problem_, grid()).integers(problem_.mask_function->program.result, 0);
    const rules::Mask mask(problem_.mask, problem_.sequences.origin, sequence_, head_, problem_.query_heads);
    for (std::size_t at = 0; at < keys_.size(); ++at) {
      if (mask.hides(problem_.features, query_, keys_[at]) ||
          (shown != nullptr && shown[at] == 0 && mask.asks_function(problem_.features, query_, keys_[at])))
        row[at] = -kInfinity;
    }
  }

  /// Takes the gradients of the scores last made back through the score function, if there is one.
  void chain_through_function(float* row, const CapturedSums& sums) const {
    if (problem_.has(Features::score_function)) functions().differentiate(problem_, grid(), {row}, sums);
  }

  /// Zeroes what is dropped and scales the rest.
  void drop(float* row) const {
    if (!problem_.dropout.given()) return;
    const rules::Dropout rule(problem_.dropout, problem_.sequences.origin, sequence_, head_);
    for (float* weight = row; const int key : keys_) {
      *weight = rule.keeps(query_, key) ? *weight * problem_.dropout.gain() : 0;
      ++weight;
    }
  }

  /// dBias += dS
  void add_to(const HeadSums& sums, const float* row) const {
    sums.add(sequence_, head_, query_, keys_, row);
  }

 private:
  static TileFunctions& functions() { return thread_scratch<TileFunctions>(); }

  [[nodiscard]] Grid grid() const { return {sequence_.batch, head_, {&query_, 1}, keys_}; }

  [[gnu::flatten]] void apply_terms(float* row, float* derivatives) const {
    const rules::Score<ScoreMath> rule(problem_.features, problem_.score, sequence_, head_);
    const Distances distances(sequence_);
    const Integers query = Integers{} + query_;
    for (int first = 0; first < std::ssize(keys_); first += kLanes) {
      Integers key;
      std::memcpy(&key, keys_.data() + first, sizeof key);
      Lanes derivative(broadcast(1));
      store(row + first, rule.apply(Lanes(load(row + first)), distances.at(query, key), derivative).vector());
      store(derivatives + first, derivative.vector());
    }
  }

  void add_bias(const core::InputBroadcast& tensor, float* row) const {
    const core::InputRows rows = as_rows(tensor);
    const InputHead bias(rows, sequence_, {}, head_);
    with_element(rows.dtype, [&]<class Element>(Element) {
      for (const int key : keys_)
        *row++ += Element::widen(*bias.at<const typename Element::Stored>(query_, key));
    });
  }

  const core::Problem& problem_;
  const rules::Sequence& sequence_;
  int head_;
  int query_;
  std::span<const int> keys_;
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
