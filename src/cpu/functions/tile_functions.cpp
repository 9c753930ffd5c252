#include "cpu/functions/tile_functions.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace foveal::cpu {

Grid TileFunctions::grid_of(int batch, int head, Interval queries, Interval keys, bool rows_are_keys) {
  const auto list = [](std::span<int> room, Interval positions) {
    std::iota(room.begin(), room.begin() + positions.size(), positions.begin);
    return room.first(positions.size());
  };
  Grid grid{batch, head, list(queries_, queries), list(keys_, keys), rows_are_keys};
  if (rows_are_keys) std::swap(grid.rows, grid.columns);
  return grid;
}

void TileFunctions::modify(const core::Problem& problem, const Grid& grid, GridFloats scores,
                           bool is_backward) {
  const core::Program& program = problem.score_function->program;
  score_.run(*problem.score_function, is_backward ? program.backward_steps : program.steps, grid, scores);
  for (int row = 0; row < grid.height(); ++row)
    std::copy_n(score_.reals(program.result, row), grid.width(), scores.row(row));
}

void TileFunctions::differentiate(const core::Problem& problem, const Grid& grid, GridFloats gradients,
                                  const CapturedSums& sums) const {
  const core::Program& program = problem.score_function->program;
  for (const auto [lookup, derivative] : program.lookup_derivatives) {
    const int tensor = program.graph[lookup].argument;
    if (!sums.is_wanted(tensor)) continue;
    // Neighbours often read the same element, and then share one atomic addition.
    i64 element = -1;
    double run = 0;
    for (int row = 0; row < grid.height(); ++row) {
      for (int column = 0; column < grid.width(); ++column) {
        const float gradient = gradients.row(row)[column];
        if (gradient == 0) continue;
        if (const i64 next = score_.integers(lookup, row)[column]; next != element)
          sums.add(tensor, std::exchange(element, next), std::exchange(run, 0));
        run += gradient * score_.reals(derivative, row)[column];
      }
    }
    sums.add(tensor, element, run);
  }
  if (program.is_additive()) return;
  for (int row = 0; row < grid.height(); ++row) {
    // The derivative of a hidden pair may be NaN.
    std::transform(gradients.row(row), gradients.row(row) + grid.width(),
                   score_.reals(program.derivative, row), gradients.row(row),
                   [](float gradient, float slope) { return gradient == 0 ? 0 : gradient * slope; });
  }
}

const Interpreter& TileFunctions::evaluate_mask(const core::Problem& problem, const Grid& grid) {
  mask_.run(*problem.mask_function, problem.mask_function->program.steps, grid);
  return mask_;
}

void TileFunctions::hide(const core::Problem& problem, const Grid& grid, GridFloats scores) {
  const Interpreter& values = evaluate_mask(problem, grid);
  for (int row = 0; row < grid.height(); ++row) {
    std::transform(scores.row(row), scores.row(row) + grid.width(),
                   values.integers(problem.mask_function->program.result, row), scores.row(row),
                   [](float score, i64 visible) {
                     return visible != 0 ? score : -std::numeric_limits<float>::infinity();
                   });
  }
}

}  // namespace foveal::cpu
