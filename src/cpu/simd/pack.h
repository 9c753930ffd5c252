// Moves rows between the caller's tensors and fp32 matrices. Nothing else knows about dtypes or strides, and
// only the rows asked for are touched, which is what keeps padding out of the arithmetic.
#pragma once

#include <algorithm>

#include "cpu/elements.h"
#include "cpu/head_rows.h"
#include "cpu/key_tile.h"
#include "cpu/simd/tiles.h"
#include "cpu/simd/transpose.h"
#include "cpu/simd/vector.h"
#include "cpu/simd/widen.h"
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
      widen_row(Element{}, source, channels, target);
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

/// Rows out of use become zero: their weights are 0, but 0 times NaN is NaN.
[[gnu::noinline]] inline void load_rows(const TileRows& from, Interval rows, int channels, Matrix to) {
  const Interval used{clamped(from.in_use.begin, rows.begin, rows.end),
                      clamped(from.in_use.end, rows.begin, rows.end)};
  for (const Interval unused : {Interval{rows.begin, used.begin}, Interval{used.end, rows.end}}) {
    for (int row = unused.begin; row < unused.end; ++row) std::fill_n(to.at(row - rows.begin), channels, 0.F);
  }
  to = to.from(used.begin - rows.begin);
  if (from.tensor.dtype == DType::float8_e4m3) return load_rows_of<Float8E4M3>(from, used, channels, to);
  with_element(from.tensor.dtype,
               [&]<class Element>(Element) { load_rows_of<Element>(from, used, channels, to); });
}

[[gnu::noinline]] inline void store_rows(Matrix from, int channels, const OutputHead& to, Interval rows) {
  with_element(to.tensor.dtype,
               [&]<class Element>(Element) { store_rows_of<Element>(from, channels, to, rows); });
}

[[gnu::noinline]] inline void add_rows(Matrix from, int channels, const OutputHead& to, Interval rows) {
  with_element(to.tensor.dtype,
               [&]<class Element>(Element) { add_rows_of<Element>(from, channels, to, rows); });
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
