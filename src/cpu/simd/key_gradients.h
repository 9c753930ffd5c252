// Adds to the fp32 sums of dK and dV, and writes the caller's tensors from them.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/simd/tiles/vector.h"
#include "cpu/sums/key_sums.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tiling.h"
#include "rules/band.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// Adds `share` to `row`, one of the rows of `sums`. That is Kahan's summation, if errors are kept.
inline void add_to_key_row(const KeySums& sums, float* row, const float* share, int channels) {
  float* const errors = row + sums.to_errors();
  for (int at = 0; at < channels; at += kLanes) {
    const Vector before = load(row + at);
    if (errors == row) {
      store(row + at, before + load(share + at));
    } else {
      const Vector term = load(share + at) - load(errors + at);
      const Vector after = before + term;
      store(row + at, after);
      store(errors + at, (after - before) - term);
    }
  }
}

inline void store_key_gradients(const core::BackwardProblem& problem, Group group, Interval keys,
                                std::span<const KeySums> parts) {
  const rules::Sequence sequence = problem.sequences[group.batch];
  // A query's NaN must not reach a key that is padding.
  const Interval in_use = rules::BandMask(problem.mask.band, sequence).keys_in_use();

  const auto store_sum = [&](const core::OutputRows& to, auto row_of, int channels, float scale) {
    const OutputHead head = key_rows(to, sequence, group.key_head);
    Floats<core::kMaxHeadSize> row;
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int channel = 0; channel < channels; channel += kLanes) {
        Vector sum{};
        for (const KeySums& part : parts) {
          if (in_use.contains(key) && part.keys().contains(key)) sum += load((part.*row_of)(key) + channel);
        }
        store(&row[channel], sum * scale);
      }
      store_rows({row.data(), 0}, channels, head, {key, key + 1});
    }
  };
  store_sum(problem.grad_k, &KeySums::grad_k, problem.head_size, problem.score.scale);
  store_sum(problem.grad_v, &KeySums::grad_v, problem.value_size, 1);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
