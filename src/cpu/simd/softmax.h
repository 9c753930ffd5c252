// Both passes of the stand-alone softmax. A row is widened into fp32 scratch, worked on there, and narrowed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "core/ops/softmax.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/tensors/elements.h"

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
  /// Its offset in the result.
  i64 result;
  /// What the last stage found, for the next.
  float summary = 0;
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

/// Turns logits into weights, given the largest, and returns the factor that normalises them.
inline float find_weights(rules::Hiding hiding, WideRow row) {
  const float sum = sum_over(row.keys, [=](int key) {
    const Vector weights = exp(load(row.values + key) - row.summary);
    store(row.values + key, weights);
    return weights;
  });
  return sum == 0 || rules::blanks_row(hiding, row.summary) ? 0 : 1 / sum;
}

inline void normalise(WideRow row) {
  for (int key = 0; key < row.keys; key += kLanes) {
    const Vector weights = load(row.values + key);
    // A NaN or +inf spoils its row, but not the hidden entries.
    store(row.values + key, weights == 0 ? weights : weights * row.summary);
  }
}

/// Where out is 0, grad_out may be anything: the gradient of a logarithm is not finite there.
inline float find_dot(WideRow row) {
  return sum_over(row.keys, [=](int key) {
    const Vector out = load(row.values + key);
    return out == 0 ? out : out * load(row.partner + key);
  });
}

/// Turns out into grad_x, given the dot product.
inline void find_gradients(float scale, WideRow row) {
  for (int key = 0; key < row.keys; key += kLanes) {
    const Vector out = load(row.values + key);
    store(row.values + key, out == 0 ? out : (load(row.partner + key) - row.summary) * out * scale);
  }
}

/// Where each row lies, from a given one on.
class RowWalk {
 public:
  RowWalk(const core::SoftmaxProblem& problem, i64 first)
      : problem_(problem), index_(first), run_end_(first) {}

  rules::SoftmaxOffsets next() {
    const core::RowAxis& fastest = problem_.axis_storage[0];
    if (index_ < run_end_) {
      at_.advance(fastest.step, 1);
    } else {
      at_ = {};
      for (i64 rest = index_; const core::RowAxis& axis : problem_.axes()) {
        at_.advance(axis.step, rest % axis.size);
        rest /= axis.size;
      }
      run_end_ = round_up(index_ + 1, fastest.size);
    }
    ++index_;
    return at_;
  }

 private:
  const core::SoftmaxProblem& problem_;
  i64 index_;
  i64 run_end_;
  rules::SoftmaxOffsets at_;
};

template <class Element>
void read_row(const core::SoftmaxProblem& problem, const rules::SoftmaxOffsets& at, const WideRow& row) {
  const rules::SoftmaxOffsets& step = problem.key_step;
  widen_row<Element>(problem.input, at.input, step.input, row.keys, row.values);
  if (problem.backward) {
    widen_row<Element>(problem.partner, at.partner, step.partner, row.keys, row.partner);
    store(row.values + row.keys, Vector{});
  } else if (problem.partner != nullptr) {
    widen_row<Boolean>(problem.partner, at.partner, step.partner, row.keys, row.partner);
  }
}

/// A short row is one chain of dependent steps, so a batch of them goes through each stage together.
template <class Element>
void softmax_rows_of(const core::SoftmaxProblem& problem, i64 begin, i64 end) {
  constexpr int kBatchRows = 8;
  constexpr int kBatchKeys = 1024;
  const i64 batch_rows = std::clamp(kBatchKeys / problem.keys, 1, kBatchRows);
  const i64 room = round_up(problem.keys, kLanes) + kLanes;
  std::vector<float> scratch(static_cast<std::size_t>(2 * batch_rows * room + kLanes));
  float* const aligned = scratch.data() + -reinterpret_cast<std::uintptr_t>(scratch.data()) / 4 % kLanes;

  RowWalk walk(problem, begin);
  std::array<WideRow, kBatchRows> rows{};
  for (i64 first = begin; first < end; first += batch_rows) {
    const std::span batch(rows.data(), static_cast<std::size_t>(std::min(batch_rows, end - first)));
    for (float* place = aligned; WideRow& row : batch) {
      const rules::SoftmaxOffsets at = walk.next();
      row = {.values = place,
             .partner = place + room,
             .keys = problem.causal ? rules::causal_keys(at.query, problem.diagonal) : problem.keys,
             .result = at.result};
      read_row<Element>(problem, at, row);
      place += 2 * room;
    }
    if (problem.backward) {
      for (WideRow& row : batch) row.summary = find_dot(row);
      for (const WideRow& row : batch) find_gradients(problem.scale, row);
    } else {
      for (WideRow& row : batch) row.summary = find_logits(problem, row);
      for (WideRow& row : batch) row.summary = find_weights(problem.hiding, row);
      for (const WideRow& row : batch) normalise(row);
    }
    for (const WideRow& row : batch) {
      std::fill(row.values + row.keys, row.values + problem.keys, 0.F);
      narrow_row<Element>(row.values, problem.keys, problem.result, row.result, problem.key_step.result);
    }
  }
}

inline void softmax_rows(const core::SoftmaxProblem& problem, i64 begin, i64 end) {
  with_element(problem.dtype, [&]<class Element>(Element) { softmax_rows_of<Element>(problem, begin, end); });
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
