// fp32 sums of dK (before scaling) and dV over some of a group's queries, for the keys that those visit.
#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cpu/threads/aligned_floats.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

class KeySums {
 public:
  KeySums() = default;

  /// All zero. Each row is padded to whole cache lines, and so to whole vectors.
  KeySums(const core::Problem& problem, Group group, Interval keys)
      : keys_(keys),
        grad_v_offset_(round_up(problem.head_size, kCacheLineFloats)),
        pitch_(pitch_for(grad_v_offset_ + problem.value_size)),
        to_errors_(is_compensated(problem, group) ? keys.size() * pitch_ : 0),
        floats_(keys.size() * pitch_ + to_errors_) {
    std::fill_n(floats_.data(), keys.size() * pitch_ + to_errors_, 0.F);
  }

  [[nodiscard]] Interval keys() const { return keys_; }
  [[nodiscard]] i64 pitch() const { return pitch_; }
  [[nodiscard]] float* grad_k(int key) const { return floats_.data() + (key - keys_.begin) * pitch_; }
  [[nodiscard]] float* grad_v(int key) const { return grad_k(key) + grad_v_offset_; }
  /// How far from a sum its rounding error is kept, or 0 if it is not.
  [[nodiscard]] i64 to_errors() const { return to_errors_; }

 private:
  /// A sum gets a term for each head and each tile of queries. Under key_indices each query adds by itself,
  /// and may do so from many tiles of its list.
  static bool is_compensated(const core::Problem& problem, Group group) {
    if (problem.has(Features::key_indices)) return problem.q.dtype == DType::float32;
    const i64 queries = problem.sequences.queries.span(group.batch).length;
    return problem.is_long_sum(ceil_div<i64>(queries, kTileKeys) * problem.group_size());
  }

  Interval keys_{};
  int grad_v_offset_ = 0;
  i64 pitch_ = 0;
  i64 to_errors_ = 0;
  AlignedFloats floats_;
};

}  // namespace foveal::cpu
