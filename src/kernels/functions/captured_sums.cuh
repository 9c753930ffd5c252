// Takes dS back through the score function, and adds up the gradients of the tensors that it captures.
//
// Many pairs read the same element, as with a table of distances or a number for each head. So a thread sums
// each run of such pairs before it adds to global memory, and a warp joins its last runs if they agree.
#pragma once

#include "kernels/functions/operations.cuh"
#include "kernels/tiles/fragment.cuh"
#include "kernels/tiles/global_sums.cuh"
#include "rules/exact_sum.h"

namespace foveal {

template <class Config>
class CapturedGradients {
  using Function = typename Config::ScoreFunction;

  FOVEAL_DEVICE static constexpr bool is_learned(int lookup) {
    return (Config::kLearnedTensors >> Function::lookup(lookup).tensor & 1) != 0;
  }

 public:
  /// Whether `pull_back` needs a score's true ModifiedScore::lookups, so that the score must be kept.
  FOVEAL_DEVICE static constexpr bool need_scores() {
    bool any = false;
    for (int n = 0; n < Function::kLookups; ++n)
      any |= is_learned(n) && Function::lookup(n).derivative_reads_score;
    return any;
  }

  FOVEAL_DEVICE explicit CapturedGradients(const CapturedSums& sums, bool adds = true)
      : sums_(sums), adds_(adds) {}

  /// Returns the gradient of the score before the function. A hidden pair's stays 0 even if the function is
  /// not finite there. In the order of for_each_pair, the pairs of a diagonal or a query follow each other
  /// among the slots of one parity, and those of a key within one row.
  FOVEAL_DEVICE float pull_back(float gradient, const ModifiedScore<Function::kLookups>& modified, int half,
                                int slot) {
    FOVEAL_UNROLL
    for (int n = 0; n < Function::kLookups; ++n) {
      if (!is_learned(n)) continue;
      Run& run = runs_[n].values[Function::lookup(n).varies_by_query ? slot & 1 : half];
      const auto [element, derivative] = modified.lookups[n];
      if (element != run.element) add(n, run), run = {element};
      if (gradient != 0) run.sum = ptx::fused(gradient, derivative, run.sum);
    }
    return Function::kAdditive || gradient == 0 ? gradient : gradient * modified.derivative;
  }

  /// All lanes take part.
  FOVEAL_DEVICE void finish() {
    FOVEAL_UNROLL
    for (int n = 0; n < Function::kLookups; ++n) {
      if (!is_learned(n)) continue;
      const auto [first, second] = runs_[n].values;
      const i64 common = ptx::value_of_lane(first.element, 0);
      if (ptx::any_lane(first.element != common || second.element != common)) {
        add(n, first), add(n, second);
        continue;
      }
      const float sum = float_sum_in_warp(first.sum + second.sum);
      if (ptx::lane() == 0) add(n, {common, sum});
    }
  }

 private:
  struct Run {
    i64 element = -1;
    float sum = 0;
  };

  FOVEAL_DEVICE void add(int lookup, const Run& run) const {
    if (!adds_ || run.element < 0 || run.sum == 0) return;
    void* const sums = sums_.of_tensors[Function::lookup(lookup).tensor];
    if constexpr (Config::kExactSums) {
      i64* const limbs = static_cast<rules::ExactSum*>(sums)[run.element].limbs;
      rules::ExactSum::split(run.sum,
                             [&](int limb, i64 amount) { ptx::add_to_global(limbs + limb, amount); });
    } else {
      ptx::add_to_global(static_cast<AtomicSum<typename Config::Element>*>(sums) + run.element, run.sum);
    }
  }

  const CapturedSums& sums_;
  bool adds_;
  Vector<Run, 2> runs_[greater(Function::kLookups, 1)];
};

}  // namespace foveal
