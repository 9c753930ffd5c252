// Reads a bias from global memory, and adds up its gradient. `Bias` is its part of the configuration.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/bias_sums.h"
#include "kernels/scores/place.cuh"

namespace foveal {

/// Any strides and any broadcast pattern, one element at a time. Positions past the end read the last one, so
/// that padding is never touched.
template <class Bias, int kColumns, bool kTransposed>
FOVEAL_DEVICE void add_bias(Accumulator<kColumns>& scores, const BroadcastTensor& bias,
                            const rules::Sequence& sequence, int head, TilePlace<kTransposed> place) {
  const auto* values = bias.head<typename Bias::Element>(sequence, head);
  const int last_query = sequence.queries.length - 1;
  const int last_key = sequence.keys.length - 1;
  scores.for_each([&](float& score, int half, int slot) {
    i64 offset = 0;
    if constexpr (Bias::kVariesByQuery)
      offset += lesser(place.query(half, slot), last_query) * bias.strides.query;
    if constexpr (Bias::kVariesByKey) offset += lesser(place.key(half, slot), last_key) * bias.strides.key;
    score = ptx::rounded_sum(score, ptx::widen(values[offset]));
  });
}

/// An element of the sums always falls to the same thread of a block, so the order of additions is fixed if
/// only one block adds to it.
template <class Bias, int kColumns>
FOVEAL_DEVICE void add_bias_gradient(const Accumulator<kColumns>& grad_scores, const BiasSums& sums,
                                     const rules::Sequence& sequence, int head, TilePlace<true> place) {
  float* plane = sums.head(sequence, head);
  const int queries = sequence.queries.length;
  const int keys = sequence.keys.length;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int key = place.key(half, 0);
    float row_sum = 0;
    FOVEAL_UNROLL
    for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
      const int query = place.query(half, slot);
      if constexpr (!Bias::kSumsByQuery) {
        row_sum += grad_scores(half, slot);
      } else if (query < queries && key < keys) {
        ptx::add_to_global(plane + i64{query} * sums.shape.keys + key, grad_scores(half, slot));
      }
    }
    if constexpr (!Bias::kSumsByQuery) {
      row_sum = quad_sum(row_sum);
      if (lane_in_quad() == 0 && key < keys) ptx::add_to_global(plane + key, row_sum);
    }
  }
}

}  // namespace foveal
