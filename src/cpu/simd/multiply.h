// The register-blocked matrix product behind all seven products of attention.
#pragma once

#include "cpu/simd/tiles.h"
#include "cpu/simd/vector.h"
#include "rules/portable.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// A left factor: part of a KeyRows, read one number at a time.
template <int RowStep, int DepthStep>
struct Factor {
  explicit Factor(Matrix key_rows) : data(key_rows.data) {}

  [[nodiscard]] float at(i64 row, i64 depth) const { return data[row * RowStep + depth * DepthStep]; }

  const float* data;
};

using Upright = Factor<KeyRows::kPitch, 1>;
using Transposed = Factor<1, KeyRows::kPitch>;

/// result = product
struct Assign {
  Matrix result;

  void operator()(int row, int column, Vector product) const { store(result.at(row, column), product); }
};

/// result += product
struct Add {
  Matrix result;

  void operator()(int row, int column, Vector product) const {
    store(result.at(row, column), load(result.at(row, column)) + product);
  }
};

/// result = result * factors[column] + product
struct RescaleAndAdd {
  Matrix result;
  const float* factors;

  void operator()(int row, int column, Vector product) const {
    float* const to = result.at(row, column);
    store(to, multiply_add(load(to), load(factors + column), product));
  }
};

/// A [rows, depth] matrix times a [depth, columns] one. Columns are rounded up to whole vectors.
struct Shape {
  int rows;
  int depth;
  int columns;
};

/// The micro-kernel: Rows by Vectors sums, which stay in registers. Each is one chain of multiply_add from
/// zero in rising depth, so its bits do not depend on the blocking.
template <int Rows, int Vectors, class Left, class Update>
[[gnu::always_inline]] inline void multiply_block(Left left, Matrix right, int first_row, int first_column,
                                                  int depth, Update update) {
  Vector sums[Rows][Vectors] = {};
#pragma GCC unroll 2
  for (int step = 0; step < depth; ++step) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
      const Vector factor = broadcast(left.at(i64{first_row} + row, step));
#pragma GCC unroll 2
      for (int vector = 0; vector < Vectors; ++vector) {
        const Vector other = load(right.at(step, first_column) + i64{vector} * kLanes);
        sums[row][vector] = multiply_add(factor, other, sums[row][vector]);
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 2
    for (int vector = 0; vector < Vectors; ++vector) {
      update(first_row + row, first_column + vector * kLanes, sums[row][vector]);
    }
  }
}

/// All rows of a strip of columns. That strip of `right` stays in the first-level cache meanwhile.
template <int Vectors, class Left, class Update>
[[gnu::noinline]] void multiply_strip(Left left, Matrix right, int column, Shape shape, Update update) {
  // 12 sums in 16 registers, or 24 in 32. Either way there are fewer loads than multiplications.
  constexpr int kRows = kRegisters * 3 / 4 / kPanelVectors;
  int row = 0;
  // Four rows are the fewest that hide the latency of multiply_add, so 8 is better cut as 4 + 4 than 6 + 2.
  for (; shape.rows - row >= kRows && shape.rows - row != 8; row += kRows) {
    multiply_block<kRows, Vectors>(left, right, row, column, shape.depth, update);
  }
  for (; shape.rows - row >= 4; row += 4) {
    multiply_block<4, Vectors>(left, right, row, column, shape.depth, update);
  }
  for (; row < shape.rows; ++row) multiply_block<1, Vectors>(left, right, row, column, shape.depth, update);
}

/// Hands left * right to `update`, a vector at a time.
template <class Left, class Update>
void multiply(Left left, Matrix right, Shape shape, Update update) {
  int column = 0;
  for (; shape.columns - column > kLanes; column += kPanelQueries) {
    multiply_strip<kPanelVectors>(left, right, column, shape, update);
  }
  if (column < shape.columns) multiply_strip<1>(left, right, column, shape, update);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
