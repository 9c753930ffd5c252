// The sums behind the gradient of a bias or of the sinks.
#pragma once

#include <memory>
#include <vector>

#include "core/problem.h"
#include "cpu/schedule/waves.h"
#include "cpu/sums/head_sums.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// Whether that bias has a gradient, and shifts all of a row's scores alike. A score function may undo that.
inline bool is_key_constant(const core::BackwardProblem& problem, int bias) {
  const core::OutputBroadcast& gradient = problem.grad_bias[bias];
  return gradient.given && gradient.shape.keys == 1 && problem.sequences.keys.rows > 1 &&
         !problem.has(Features::score_function);
}

class BroadcastSums {
 public:
  /// A task's own sums, [head of the group, key], for a gradient with no query axis. Otherwise empty.
  using Own = std::vector<double>;

  /// Starts at zero. Everything here does nothing if `gradient` is not given.
  BroadcastSums(const core::Problem& problem, const core::OutputBroadcast& gradient, const Waves& waves,
                int threads);

  [[nodiscard]] Own make_own(Group group) const;
  /// Where a task adds one head's share.
  [[nodiscard]] HeadSums target(Group group, int head, Own& own) const;
  /// For one thread at a time.
  void add(Group group, const Own& own) const;
  /// Writes every element of the gradient.
  void finish(int threads) const;

 private:
  [[nodiscard]] int own_keys(Group group) const;
  template <class Sum>
  [[nodiscard]] std::unique_ptr<Sum[]> make_copies(int threads) const;
  template <class Sum>
  void join_copies(Sum* sums, int threads) const;

  const core::Problem& problem_;
  const core::OutputBroadcast& gradient_;
  const Waves& waves_;
  int copies_;
  /// At most one holds the copies. Neither does where adding to the gradient in place loses nothing.
  std::unique_ptr<float[]> floats_;
  std::unique_ptr<double[]> doubles_;
};

}  // namespace foveal::cpu
