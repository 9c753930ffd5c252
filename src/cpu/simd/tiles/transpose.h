// Transposes fp32 matrices.
#pragma once

#include <array>
#include <cstring>

#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/vector.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// Works in squares of 4, so both matrices need room for sizes rounded up to that.
[[gnu::noinline]] inline void transpose(Matrix from, int rows, int columns, Matrix to) {
  using Quad = float __attribute__((vector_size(4 * sizeof(float))));
  const auto zip_low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto zip_high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int row = 0; row < rows; row += 4) {
    for (int column = 0; column < columns; column += 4) {
      std::array<Quad, 4> square;
      for (int line = 0; line < 4; ++line)
        std::memcpy(&square[line], from.at(row + line, column), sizeof(Quad));
      for (int round = 0; round < 2; ++round) {
        const auto [a, b, c, d] = square;
        square = {zip_low(a, c), zip_high(a, c), zip_low(b, d), zip_high(b, d)};
      }
      for (int line = 0; line < 4; ++line)
        std::memcpy(to.at(column + line, row), &square[line], sizeof(Quad));
    }
  }
}

/// Within each `kGroup` lanes, takes `kUnit` lanes from two vectors by turns: from their lower or upper half.
template <int kUnit, int kGroup, int kHalf>
constexpr int zipped_lane(int lane) {
  const int unit = lane % kGroup / kUnit;
  return unit % 2 * kLanes + lane / kGroup * kGroup + kHalf * kGroup / 2 + unit / 2 * kUnit + lane % kUnit;
}

/// Transposes the squares of units that each `kGroup` lanes of that many lines form.
template <int kUnit, int kGroup>
[[gnu::always_inline]] inline void transpose_units(Vector (&lines)[kLanes]) {
  constexpr int kApart = kGroup / 2;
#pragma GCC unroll 2
  for (int round = kUnit; round < kGroup; round *= 2) {
    Vector zipped[kLanes];
#pragma GCC unroll 16
    for (int line = 0; line < kLanes; ++line) {
      const int unit = line % kGroup / kUnit;
      const int source = line / kGroup * kGroup + unit / 2 * kUnit + line % kUnit;
      zipped[line] = unit % 2 == 0
                         ? shuffle<zipped_lane<kUnit, kGroup, 0>>(lines[source], lines[source + kApart])
                         : shuffle<zipped_lane<kUnit, kGroup, 1>>(lines[source], lines[source + kApart]);
    }
#pragma GCC unroll 16
    for (int line = 0; line < kLanes; ++line) lines[line] = zipped[line];
  }
}

/// Transposes as many rows as a vector has lanes. Columns are rounded up to that too.
[[gnu::noinline]] inline void transpose_vectors(Matrix from, int columns, Matrix to) {
  for (int column = 0; column < columns; column += kLanes) {
    Vector lines[kLanes];
#pragma GCC unroll 16
    for (int line = 0; line < kLanes; ++line) lines[line] = load(from.at(line, column));
    // Shuffles are cheapest if they stay within 128 bits, or move those whole.
    transpose_units<1, 4>(lines);
    transpose_units<4, kLanes>(lines);
#pragma GCC unroll 16
    for (int line = 0; line < kLanes; ++line) store(to.at(column + line), lines[line]);
  }
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
