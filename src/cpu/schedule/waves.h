// Lets groups add to one bias gradient with no locks and in a fixed order.
//
// Two groups add to the same elements if they differ only along axes that the bias is broadcast over. So the
// backward pass runs in waves, one after the other, and such groups are put in different waves. A small bias
// has several copies of its sums, which lets that many of them into each wave. A bias with no query axis
// plays no part here: each task has sums of its own for it.
#pragma once

#include <vector>

#include "core/problem.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// Whether several groups add to the same rows of this gradient.
bool groups_share_rows(const core::Problem& problem, const core::OutputBroadcast& gradient);

class Waves {
 public:
  Waves(const core::BackwardProblem& problem, int threads);

  [[nodiscard]] const std::vector<std::vector<Group>>& groups() const { return groups_; }
  [[nodiscard]] int copies() const { return copies_; }
  [[nodiscard]] int copy_for(Group group) const { return static_cast<int>(turn_of(group) % copies_); }
  /// Whether the heads of a group add to the same rows, so that one task must take all heads of a block.
  [[nodiscard]] bool heads_together() const { return over_heads_; }

 private:
  /// Groups with the same turn never add to the same rows.
  [[nodiscard]] i64 turn_of(Group group) const;

  int inner_size_;
  int key_heads_;
  /// The axes that some bias is broadcast over.
  bool over_outer_ = false;
  bool over_inner_ = false;
  bool over_heads_ = false;
  int copies_ = 1;
  std::vector<std::vector<Group>> groups_;
};

}  // namespace foveal::cpu
