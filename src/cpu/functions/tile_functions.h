// Applies a call's score and mask functions to a tile of scores.
#pragma once

#include <array>

#include "core/problem.h"
#include "cpu/functions/captured_sums.h"
#include "cpu/functions/interpreter.h"
#include "cpu/tiling.h"

namespace foveal::cpu {

class TileFunctions {
 public:
  /// Both sides have at most kTileKeys positions. The result lasts until the next call.
  Grid grid_of(int batch, int head, Interval queries, Interval keys, bool rows_are_keys);

  /// S = score_mod(S). In a backward it keeps what `differentiate` needs.
  void modify(const core::Problem& problem, const Grid& grid, GridFloats scores, bool is_backward);

  /// For the tile last modified: adds to the captured tensors' sums, and then dS *= d(score_mod) / dS.
  void differentiate(const core::Problem& problem, const Grid& grid, GridFloats gradients,
                     const CapturedSums& sums) const;

  /// A row of 0 and 1 for each of the grid's, which lasts until the next call.
  const Interpreter& evaluate_mask(const core::Problem& problem, const Grid& grid);

  /// Writes -inf where the mask function is false.
  void hide(const core::Problem& problem, const Grid& grid, GridFloats scores);

 private:
  Interpreter score_;
  Interpreter mask_;
  std::array<int, kTileKeys> queries_{};
  std::array<int, kTileKeys> keys_{};
};

}  // namespace foveal::cpu
