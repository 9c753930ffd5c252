// Moves rows between the caller's tensors and fp32 matrices. Nothing else knows about dtypes or strides, and
// only the rows asked for are touched, which is what keeps padding out of the arithmetic.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/elements.h"
#include "cpu/head_rows.h"
#include "cpu/key_tile.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/vector.h"
#include "foveal/tensor.h"
#include "rules/portable.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

template <class Element, class Rows>
void load_rows_of(const Rows& from, Interval rows, int channels, Matrix to) {
  const i64 stride = from.tensor.strides.channel;
  for (int row = 0; row < rows.size(); ++row) {
    const auto* const source = from.template at<const typename Element::Stored>(rows.begin + row);
    float* const target = to.at(row);
    if (stride == 1) {
#pragma omp simd
      for (int at = 0; at < channels; ++at) target[at] = Element::widen(source[at]);
    } else {
      for (int at = 0; at < channels; ++at) target[at] = Element::widen(source[at * stride]);
    }
  }
}

template <class Element>
void store_rows_of(Matrix from, int channels, const OutputHead& to, Interval rows) {
  const i64 stride = to.tensor.strides.channel;
  for (int row = 0; row < rows.size(); ++row) {
    const float* const source = from.at(row);
    auto* const target = to.at<typename Element::Stored>(rows.begin + row);
    if (stride == 1) {
#pragma omp simd
      for (int at = 0; at < channels; ++at) target[at] = Element::narrow(source[at]);
    } else {
      for (int at = 0; at < channels; ++at) target[at * stride] = Element::narrow(source[at]);
    }
  }
}

template <class Element>
void add_rows_of(Matrix from, int channels, const OutputHead& to, Interval rows) {
  const i64 stride = to.tensor.strides.channel;
  for (int row = 0; row < rows.size(); ++row) {
    const float* const source = from.at(row);
    auto* const target = to.at<typename Element::Stored>(rows.begin + row);
    if (stride == 1) {
#pragma omp simd
      for (int at = 0; at < channels; ++at)
        target[at] = Element::narrow(Element::widen(target[at]) + source[at]);
    } else {
      for (int at = 0; at < channels; ++at) {
        target[at * stride] = Element::narrow(Element::widen(target[at * stride]) + source[at]);
      }
    }
  }
}

[[gnu::noinline]] inline void load_rows(const InputHead& from, Interval rows, int channels, Matrix to) {
  if (from.tensor.dtype == DType::boolean) return load_rows_of<Boolean>(from, rows, channels, to);
  with_element(from.tensor.dtype,
               [&]<class Element>(Element) { load_rows_of<Element>(from, rows, channels, to); });
}

[[gnu::noinline]] inline void load_rows(const TileRows& from, Interval rows, int channels, Matrix to) {
  if (from.tensor.dtype == DType::float8_e4m3) return load_rows_of<Float8E4M3>(from, rows, channels, to);
  with_element(from.tensor.dtype,
               [&]<class Element>(Element) { load_rows_of<Element>(from, rows, channels, to); });
}

[[gnu::noinline]] inline void store_rows(Matrix from, int channels, const OutputHead& to, Interval rows) {
  with_element(to.tensor.dtype,
               [&]<class Element>(Element) { store_rows_of<Element>(from, channels, to, rows); });
}

[[gnu::noinline]] inline void add_rows(Matrix from, int channels, const OutputHead& to, Interval rows) {
  with_element(to.tensor.dtype,
               [&]<class Element>(Element) { add_rows_of<Element>(from, channels, to, rows); });
}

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

/// Loads a panel's queries as `rows`, and transposed as `columns`. Lanes without a query become zero.
inline void load_panel(const InputHead& from, const Panel& panel, int channels, Matrix rows, Matrix columns) {
  load_rows(from, panel.queries, channels, rows);
  for (int row = panel.queries.size(); row < panel.lanes(); ++row) std::fill_n(rows.at(row), channels, 0.F);
  transpose(rows, panel.lanes(), channels, columns);
}

/// Stores a panel's `columns`, by way of `rows`.
inline void store_panel(Matrix columns, Matrix rows, int channels, const OutputHead& to, const Panel& panel) {
  transpose(columns, channels, panel.queries.size(), rows);
  store_rows(rows, channels, to, panel.queries);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
