// Prefetches the next tile's keys and values a row at a time, in between the micro-kernels of the current
// tile. One head's rows usually lie too far apart for the hardware to do this by itself.
#pragma once

#include <array>
#include <cstddef>

#include "core/problem.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

class Lookahead {
 public:
  explicit Lookahead(const core::Problem& problem)
      : k_(problem.k, problem.head_size), v_(problem.v, problem.value_size) {}

  void aim_at(const KeyTile& tile, int key_head) {
    rows_ = tile.rows_in_use();
    k_.aim_at(tile.k(key_head));
    v_.aim_at(tile.v(key_head));
  }

  [[gnu::always_inline]] void step() {
    if (rows_.begin >= rows_.end) return;
    k_.prefetch(rows_.begin);
    v_.prefetch(rows_.begin);
    ++rows_.begin;
  }

 private:
  class Bytes {
   public:
    Bytes(const core::InputRows& tensor, int channels)
        : element_(static_cast<i64>(core::size_of(tensor.dtype))),
          length_(tensor.strides.channel == 1 ? channels * element_ : 0) {}

    void aim_at(const TileRows& rows) {
      const auto* const data = static_cast<const std::byte*>(rows.tensor.data);
      for (int row = rows.in_use.begin; row < rows.in_use.end; ++row)
        starts_[row] = data + rows.offset(row) * element_;
    }

    // A call to a function that only prefetches counts as doing nothing, and would be removed.
    [[gnu::always_inline]] void prefetch(int row) const {
      constexpr int kForReading = 0;
      constexpr int kSecondLevel = 2;
      for (i64 at = 0; at < length_; at += kCacheLineBytes) {
        __builtin_prefetch(starts_[row] + at, kForReading, kSecondLevel);
      }
    }

   private:
    i64 element_;
    i64 length_;
    std::array<const std::byte*, kTileKeys> starts_;
  };

  Bytes k_;
  Bytes v_;
  Interval rows_{};
};

}  // namespace foveal::cpu
