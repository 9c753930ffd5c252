// Prefetches the next tile's keys and values a row at a time, in between the micro-kernels of the current
// tile. One head's rows usually lie too far apart for the hardware to do this by itself.
#pragma once

#include <cstddef>

#include "core/problem.h"
#include "cpu/head_rows.h"
#include "cpu/tiling.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::cpu {

class Lookahead {
 public:
  Lookahead(const core::Problem& problem, const rules::Sequence& sequence, int key_head)
      : k_(key_rows(problem.k, sequence, key_head), problem.head_size),
        v_(key_rows(problem.v, sequence, key_head), problem.value_size) {}

  void aim_at(Interval keys) { keys_ = keys; }

  [[gnu::always_inline]] void step() {
    if (keys_.begin >= keys_.end) return;
    k_.prefetch(keys_.begin);
    v_.prefetch(keys_.begin);
    ++keys_.begin;
  }

 private:
  struct Bytes {
    Bytes(const InputHead& head, int channels) : data(static_cast<const std::byte*>(head.tensor.data)) {
      const auto element = static_cast<i64>(core::size_of(head.tensor.dtype));
      first = head.first * element;
      stride = head.tensor.strides.row * element;
      length = head.tensor.strides.channel == 1 ? channels * element : 0;
    }

    // A call to a function that only prefetches counts as doing nothing, and would be removed.
    [[gnu::always_inline]] void prefetch(int row) const {
      constexpr int kForReading = 0;
      constexpr int kSecondLevel = 2;
      for (i64 at = 0; at < length; at += kCacheLineBytes) {
        __builtin_prefetch(data + (first + row * stride + at), kForReading, kSecondLevel);
      }
    }

    const std::byte* data;
    i64 first;
    i64 stride;
    i64 length;
  };

  Bytes k_;
  Bytes v_;
  Interval keys_{};
};

}  // namespace foveal::cpu
