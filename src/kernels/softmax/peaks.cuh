// A peak is the largest logit in a thread's part of a row of one tile.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// Of a thread's two rows.
using Peaks = Vector<float, 2>;

/// How far a score may exceed the row max before that moves, if P is rounded to this type. A trained model's
/// scores spread widely, and each move stalls a whole block, so the 16-bit types allow what their range can.
template <class P>
inline constexpr float kSlack = (kSame<P, bf16>  ? 32
                                 : kSame<P, f16> ? 15
                                                 : 8) *
                                kLn2;

/// score - m. A row that has seen no key yet must not compute -inf - -inf.
FOVEAL_DEVICE float above(float score, float row_max) {
  return score - (row_max == -ptx::infinity() ? 0 : row_max);
}

/// Reduces this thread's part of a row, three numbers at a time.
template <int kColumns, class Choose>
FOVEAL_DEVICE float fold_row(const Accumulator<kColumns>& logits, int half, Choose choose) {
  // Two chains, so that each comparison need not wait for the last.
  float chains[2] = {logits(half, 0), logits(half, 1)};
  FOVEAL_UNROLL
  for (int slot = 2; slot + 2 < Accumulator<kColumns>::kSlots; slot += 2)
    chains[slot / 2 % 2] = choose(chains[slot / 2 % 2], logits(half, slot), logits(half, slot + 1));
  constexpr int kLast = Accumulator<kColumns>::kSlots - 1;
  return choose(choose(chains[0], logits(half, kLast - 1), logits(half, kLast)), chains[1], chains[1]);
}

template <int kColumns>
FOVEAL_DEVICE Peaks find_peaks(const Accumulator<kColumns>& logits) {
  const auto greatest = [](float a, float b, float c) { return ptx::max(a, ptx::max(b, c)); };
  return {{fold_row(logits, 0, greatest), fold_row(logits, 1, greatest)}};
}

}  // namespace foveal
