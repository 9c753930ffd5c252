// Both passes of the stand-alone softmax. A row is widened into fp32 scratch, worked on there, and narrowed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/softmax_problem.h"
#include "cpu/elements.h"
#include "cpu/simd/vector.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// `count` elements, `stride` apart.
template <class Element>
[[gnu::noinline]] void widen_row(const void* tensor, i64 start, i64 stride, int count, float* to) {
  const auto* const from = static_cast<const typename Element::Stored*>(tensor) + start;
  if (stride == 1) {
#pragma omp simd simdlen(kLanes)
    for (int key = 0; key < count; ++key) to[key] = Element::widen(from[key]);
  } else {
    for (int key = 0; key < count; ++key) to[key] = Element::widen(from[key * stride]);
  }
}

template <class Element>
[[gnu::noinline]] void narrow_row(const float* from, int count, void* tensor, i64 start, i64 stride) {
  auto* const to = static_cast<typename Element::Stored*>(tensor) + start;
  if (stride == 1) {
#pragma omp simd simdlen(kLanes)
    for (int key = 0; key < count; ++key) to[key] = Element::narrow(from[key]);
  } else {
    for (int key = 0; key < count; ++key) to[key * stride] = Element::narrow(from[key]);
  }
}

/// Combines a vector's lanes pairwise.
template <class Combine>
[[gnu::always_inline]] inline float fold_lanes(Vector vector, Combine combine) {
  std::array<float, kLanes> lanes{};
  store(lanes.data(), vector);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

/// The sum of `term(key)` over whole vectors. Blocks are added in fp64, so a long row loses nothing.
template <class Term>
[[gnu::always_inline]] inline float sum_over(int keys, Term term) {
  constexpr int kBlockKeys = 32 * kLanes;
  double sum = 0;
  for (int begin = 0; begin < keys; begin += kBlockKeys) {
    const int end = std::min(begin + kBlockKeys, keys);
    Vector block{};
    for (int key = begin; key < end; key += kLanes) block += term(key);
    sum += fold_lanes(block, [](float a, float b) { return a + b; });
  }
  return static_cast<float>(sum);
}

/// A row's first `keys` keys in fp32: the input, which becomes the result, and its partner. Both have room to
/// end on a whole vector.
struct WideRow {
  float* values;
  float* partner;
  int keys;
};

/// Turns x into logits, and returns the largest.
inline float find_logits(const core::SoftmaxProblem& problem, WideRow row) {
  const bool masked = problem.partner != nullptr;
  const bool exact = problem.hiding == rules::Hiding::exact;
  const Vector scale = broadcast(problem.scale);
  // Not -inf, which would make the weight of a hidden key NaN.
  Vector largest = broadcast(std::numeric_limits<float>::lowest());
  for (int key = 0; key < row.keys; key += kLanes) {
    Vector logits = load(row.values + key) * scale;
    if (masked && exact) logits = load(row.partner + key) != 0 ? -kInfinity : logits;
    if (masked && !exact) logits = load(row.partner + key) == 1 ? rules::kMegatronFill : logits;
    if (key + kLanes > row.keys) logits = counting_from(key) < row.keys ? logits : -kInfinity;
    store(row.values + key, logits);
    largest = max(logits, largest);
  }
  return fold_lanes(largest, [](float a, float b) { return a > b ? a : b; });
}

inline void softmax_forward(const core::SoftmaxProblem& problem, WideRow row) {
  const float largest = find_logits(problem, row);
  const float sum = sum_over(row.keys, [=](int key) {
    const Vector weights = exp(load(row.values + key) - largest);
    store(row.values + key, weights);
    return weights;
  });
  const float factor = sum == 0 || rules::blanks_row(problem.hiding, largest) ? 0 : 1 / sum;
  for (int key = 0; key < row.keys; key += kLanes) {
    const Vector weights = load(row.values + key);
    // A NaN or +inf spoils its row, but not the hidden entries.
    store(row.values + key, weights == 0 ? weights : weights * factor);
  }
}

/// Where out is 0, grad_out may be anything: the gradient of a logarithm is not finite there.
inline void softmax_backward(float scale, WideRow row) {
  store(row.values + row.keys, Vector{});
  const float dot = sum_over(row.keys, [=](int key) {
    const Vector out = load(row.values + key);
    return out == 0 ? out : out * load(row.partner + key);
  });
  for (int key = 0; key < row.keys; key += kLanes) {
    const Vector out = load(row.values + key);
    store(row.values + key, out == 0 ? out : (load(row.partner + key) - dot) * out * scale);
  }
}

inline rules::SoftmaxOffsets offsets_of_row(const core::SoftmaxProblem& problem, i64 index) {
  rules::SoftmaxOffsets offsets;
  for (const core::RowAxis& axis : problem.axes()) {
    offsets.advance(axis.step, index % axis.size);
    index /= axis.size;
  }
  return offsets;
}

template <class Element>
void softmax_rows_of(const core::SoftmaxProblem& problem, i64 begin, i64 end) {
  const auto room = static_cast<std::size_t>(round_up(problem.keys, kLanes)) + kLanes;
  std::vector<float> scratch(2 * room + kLanes);
  float* const aligned = scratch.data() + -reinterpret_cast<std::uintptr_t>(scratch.data()) / 4 % kLanes;
  const rules::SoftmaxOffsets& step = problem.key_step;
  const core::RowAxis fastest = problem.axis_storage[0];
  rules::SoftmaxOffsets at;
  for (i64 index = begin, run_end = begin; index < end; ++index, at.advance(fastest.step, 1)) {
    if (index == run_end) {
      at = offsets_of_row(problem, index);
      run_end = round_up(index + 1, fastest.size);
    }
    const WideRow row{aligned, aligned + room,
                      problem.causal ? rules::causal_keys(at.query, problem.diagonal) : problem.keys};
    widen_row<Element>(problem.input, at.input, step.input, row.keys, row.values);
    if (problem.backward) {
      widen_row<Element>(problem.partner, at.partner, step.partner, row.keys, row.partner);
      softmax_backward(problem.scale, row);
    } else {
      if (problem.partner)
        widen_row<Boolean>(problem.partner, at.partner, step.partner, row.keys, row.partner);
      softmax_forward(problem, row);
    }
    std::fill(row.values + row.keys, row.values + problem.keys, 0.F);
    narrow_row<Element>(row.values, problem.keys, problem.result, at.result, step.result);
  }
}

inline void softmax_rows(const core::SoftmaxProblem& problem, i64 begin, i64 end) {
  with_element(problem.dtype, [&]<class Element>(Element) { softmax_rows_of<Element>(problem, begin, end); });
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
