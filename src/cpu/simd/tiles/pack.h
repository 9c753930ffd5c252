// Moves rows between the caller's tensors and fp32 matrices. Nothing else knows about dtypes or strides, and
// only the rows asked for are touched, which is what keeps padding out of the arithmetic.
#pragma once

#include <algorithm>

#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/transpose.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/simd/tiles/widen.h"
#include "cpu/tensors/elements.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/key_tile.h"
#include "cpu/tensors/residuals.h"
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
void load_fp8_rows(const TileRows& from, Interval rows, int channels, Matrix to) {
  load_rows_of<Element>(from, rows, channels, to);
  if (from.scales.data == nullptr) return;
  for (int row = 0; row < rows.size(); ++row) {
    const float scale = from.scale(rows.begin + row);
    for (int at = 0; at < channels; at += kLanes) store(to.at(row, at), load(to.at(row, at)) * scale);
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

/// One head's queries, times their scales if they are fp8.
[[gnu::noinline]] inline void load_queries(const core::Problem& problem, const rules::Sequence& sequence,
                                           int head, Interval rows, Matrix to) {
  const InputHead from = query_rows(problem.q, sequence, head);
  if (!problem.has(Features::fp8_queries)) return load_rows(from, rows, problem.head_size, to);
  load_rows_of<Float8E4M3>(from, rows, problem.head_size, to);
  for (int row = 0; row < rows.size(); ++row) {
    const float scale = problem.q_scales.at(sequence, head, sequence.queries.start + rows.begin + row);
    for (int at = 0; at < problem.head_size; ++at) *to.at(row, at) *= scale;
  }
}

/// Rows out of use become zero: their P is 0, but 0 times NaN is NaN.
[[gnu::noinline]] inline void load_rows(const TileRows& from, Interval rows, int channels, Matrix to) {
  const Interval used{clamped(from.in_use.begin, rows.begin, rows.end),
                      clamped(from.in_use.end, rows.begin, rows.end)};
  for (const Interval unused : {Interval{rows.begin, used.begin}, Interval{used.end, rows.end}}) {
    for (int row = unused.begin; row < unused.end; ++row) std::fill_n(to.at(row - rows.begin), channels, 0.F);
  }
  to = to.from(used.begin - rows.begin);
  if (from.tensor.dtype == DType::float8_e4m3) return load_fp8_rows<Float8E4M3>(from, used, channels, to);
  if (from.tensor.dtype == DType::float8_e5m2) return load_fp8_rows<Float8E5M2>(from, used, channels, to);
  with_element(from.tensor.dtype,
               [&]<class Element>(Element) { load_rows_of<Element>(from, used, channels, to); });
}

[[gnu::noinline]] inline void store_rows(Matrix from, int channels, const OutputHead& to, Interval rows) {
  with_element(to.tensor.dtype,
               [&]<class Element>(Element) { store_rows_of<Element>(from, channels, to, rows); });
}

/// Stores rows of the output, and their residuals if those are wanted.
[[gnu::noinline]] inline void store_out_rows(Matrix from, const core::ForwardProblem& problem,
                                             const rules::Sequence& sequence, int head, Interval rows) {
  const auto channels = static_cast<std::size_t>(problem.value_size);
  store_rows(from, problem.value_size, query_rows(problem.out, sequence, head), rows);
  const OutputHead residual = query_rows(problem.residual, sequence, head);
  for (int row = 0; residual.given() && row < rows.size(); ++row)
    store_residuals(problem.out.dtype, {from.at(row), channels}, residual.at<std::int8_t>(rows.begin + row));
}

/// Loads rows of the output, with their residuals if those are given. Returns what they must be multiplied
/// by.
[[gnu::noinline]] inline float load_out_rows(const core::BackwardProblem& problem,
                                             const rules::Sequence& sequence, int head, Interval rows,
                                             Matrix to) {
  const auto channels = static_cast<std::size_t>(problem.value_size);
  load_rows(query_rows(problem.out, sequence, head), rows, problem.value_size, to);
  const InputHead residual = query_rows(problem.residual, sequence, head);
  for (int row = 0; residual.given() && row < rows.size(); ++row)
    add_residuals(problem.out.dtype, {to.at(row), channels}, residual.at<const std::int8_t>(rows.begin + row),
                  problem.dropout);
  return residual.given() ? problem.dropout.gain() : 1;
}

/// Transposes a panel's `rows` into its `columns`. Lanes without a query become zero.
inline void rows_to_columns(Matrix rows, const Panel& panel, int channels, Matrix columns) {
  for (int row = panel.queries.size(); row < panel.lanes(); ++row) std::fill_n(rows.at(row), channels, 0.F);
  transpose(rows, panel.lanes(), channels, columns);
}

/// Loads a panel's queries as `rows`, and transposed as `columns`.
inline void load_panel(const InputHead& from, const Panel& panel, int channels, Matrix rows, Matrix columns) {
  load_rows(from, panel.queries, channels, rows);
  rows_to_columns(rows, panel, channels, columns);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
