// Evaluates a user's function on a grid of scores, one operation at a time for the whole grid. A value that
// is the same along a side is computed once.
#pragma once

#include <span>
#include <vector>

#include "core/functions/function.h"

namespace foveal::cpu {

/// Some queries and keys of one head. Either side may be the rows.
struct Grid {
  int batch = 0;
  int head = 0;
  std::span<const int> rows{};
  std::span<const int> columns{};
  bool rows_are_keys = false;

  [[nodiscard]] int height() const { return static_cast<int>(rows.size()); }
  [[nodiscard]] int width() const { return static_cast<int>(columns.size()); }
};

/// A number for each pair of a grid.
struct GridFloats {
  float* data = nullptr;
  i64 pitch = 0;

  [[nodiscard]] float* row(int index) const { return data + index * pitch; }
};

class Interpreter {
 public:
  /// Computes the nodes `steps`. A mask function needs no `scores`.
  void run(const core::BoundFunction& function, std::span<const int> steps, const Grid& grid,
           GridFloats scores = {});

  /// A row of a node's values.
  [[nodiscard]] const float* reals(int node, int row) const { return &reals_[places_[node].of_reals(row)]; }

  /// For a lookup of reals: which element each read, counting as in a contiguous tensor, or -1 for none.
  [[nodiscard]] const i64* integers(int node, int row) const {
    return &integers_[places_[node].of_integers(row)];
  }

 private:
  class Step;

  struct Place {
    i64 reals;
    i64 integers;
    /// 0 if all rows are alike.
    i64 pitch;

    [[nodiscard]] i64 of_reals(int row) const { return reals + row * pitch; }
    [[nodiscard]] i64 of_integers(int row) const { return integers + row * pitch; }
  };

  std::vector<Place> places_;
  std::vector<float> reals_;
  std::vector<i64> integers_;
};

}  // namespace foveal::cpu
