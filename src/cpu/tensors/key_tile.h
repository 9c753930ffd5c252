// Finds a tile's rows of k and v, whether they follow each other or lie in pages.
#pragma once

#include <array>

#include "core/problem.h"
#include "cpu/tiling.h"
#include "rules/band.h"
#include "rules/pages.h"
#include "rules/portable.h"
#include "rules/sequences.h"

namespace foveal::cpu {

/// One head's rows of a tile, which count from its first key.
struct TileRows {
  [[nodiscard]] i64 offset(int row) const { return offsets[row] + head_offset; }

  template <class Element>
  [[nodiscard]] Element* at(int row) const {
    return static_cast<Element*>(tensor.data) + offset(row);
  }

  const core::InputRows& tensor;
  const i64* offsets;
  i64 head_offset;
  /// The other rows are padding, and have no address.
  Interval in_use;
};

class KeyTile {
 public:
  KeyTile() = default;

  /// The pages of the keys in use exist, because a call on the CPU has had its indices checked.
  KeyTile(const core::Problem& problem, const rules::Sequence& sequence, Interval keys)
      : problem_(&problem), size_(keys.size()) {
    const Interval used = rules::BandMask(problem.mask.band, sequence).keys_in_use();
    in_use_ = {clamped(used.begin - keys.begin, 0, size_), clamped(used.end - keys.begin, 0, size_)};
    const rules::PageTable& pages = problem.pages;
    const int first = sequence.keys.start + keys.begin;
    for (int row = in_use_.begin; row < in_use_.end; ++row) {
      if (pages.given()) {
        const rules::PagedRow place = pages.locate(sequence.batch, first + row);
        k_[row] = place.offset(problem.k.strides, 0);
        v_[row] = place.offset(problem.v.strides, 0);
      } else {
        k_[row] = problem.k.strides.offset(sequence, 0, first + row);
        v_[row] = problem.v.strides.offset(sequence, 0, first + row);
      }
    }
  }

  [[nodiscard]] Interval rows() const { return {0, size_}; }
  [[nodiscard]] Interval rows_in_use() const { return in_use_; }
  [[nodiscard]] TileRows k(int head) const {
    return {problem_->k, k_.data(), head * problem_->k.strides.head, in_use_};
  }
  [[nodiscard]] TileRows v(int head) const {
    return {problem_->v, v_.data(), head * problem_->v.strides.head, in_use_};
  }

 private:
  const core::Problem* problem_ = nullptr;
  int size_ = 0;
  Interval in_use_{};
  std::array<i64, kTileKeys> k_;
  std::array<i64, kTileKeys> v_;
};

}  // namespace foveal::cpu
