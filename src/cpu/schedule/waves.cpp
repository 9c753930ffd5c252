#include "cpu/schedule/waves.h"

#include <algorithm>

namespace foveal::cpu {
namespace {

/// Each thread is worth this many copies of the sums, or this many floats if that is fewer.
constexpr i64 kCopiesPerThread = 8;
constexpr i64 kFloatsPerThread = 1 << 20;

}  // namespace

bool groups_share_rows(const core::Problem& problem, const core::OutputBroadcast& gradient) {
  const rules::BroadcastShape& shape = gradient.shape;
  return gradient.given && shape.queries > 1 &&
         (i64{shape.outer} * shape.inner < problem.sequences.batch_size || shape.heads < problem.key_heads);
}

Waves::Waves(const core::BackwardProblem& problem, int threads)
    : inner_size_(problem.sequences.inner_size), key_heads_(problem.key_heads) {
  const int batch_size = problem.sequences.batch_size;
  if (batch_size == 0 || key_heads_ == 0) return;

  i64 shared_floats = 0;
  for (const core::OutputBroadcast& gradient : problem.grad_bias) {
    if (!gradient.given || gradient.shape.queries <= 1) continue;
    over_outer_ |= gradient.shape.outer == 1;
    over_inner_ |= gradient.shape.inner == 1;
    over_heads_ |= gradient.shape.heads == 1;
    if (groups_share_rows(problem, gradient)) shared_floats += gradient.shape.size();
  }
  const i64 turns = turn_of({batch_size - 1, key_heads_ - 1}) + 1;
  const i64 affordable = threads * kFloatsPerThread / std::max<i64>(shared_floats, 1);
  copies_ = static_cast<int>(std::clamp<i64>(affordable, 1, std::min(turns, threads * kCopiesPerThread)));

  groups_.resize(ceil_div<i64>(turns, copies_));
  for (Group group; group.batch < batch_size; ++group.batch) {
    for (group.key_head = 0; group.key_head < key_heads_; ++group.key_head) {
      groups_[turn_of(group) / copies_].push_back(group);
    }
  }
}

i64 Waves::turn_of(Group group) const {
  i64 turn = over_outer_ ? group.batch / inner_size_ : 0;
  if (over_inner_) turn = turn * inner_size_ + group.batch % inner_size_;
  if (over_heads_) turn = turn * key_heads_ + group.key_head;
  return turn;
}

}  // namespace foveal::cpu
