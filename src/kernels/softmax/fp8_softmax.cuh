// The online softmax for products in fp8. An e4m3 spans only 17 powers of two, and the 8-bit tensor cores add
// with only 14 bits. Beside one heavy key, either would lose a long tail of faint ones. So each tile of keys
// is weighed by itself, and joins the others in true fp32:
//
//   t  = rowmax(S)                  P  = e4m3(256 * exp(S - t))
//   m' = t, but only if that exceeds m by kSlack
//   (O', l') = exp(m - m') * (O, l) + exp(t - m') / 256 * P (V, 1)
//
// A tile's largest weight is then exact. And l sums P as it was rounded, so O / l is a true mean of V.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/softmax/chunk_sums.cuh"
#include "kernels/softmax/peaks.cuh"

namespace foveal {

/// Tracks a thread's two rows. No branch changes the bits of a row that did not need it.
class Fp8Softmax : public MergedRows {
 public:
  /// What turns each row's logits into scores. Both are positive.
  FOVEAL_DEVICE Fp8Softmax(float upper_unit, float lower_unit) : units_{upper_unit, lower_unit} {}

  /// Finds t, and brings O to the new m. All lanes take part.
  template <int kColumns, int kChannels>
  FOVEAL_DEVICE void weigh_tile(Accumulator<kColumns>& logits, Accumulator<kChannels>& out) {
    Peaks peaks = find_peaks(logits);
    float tops[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float& peak = peaks.values[half];
      peak = quad_max(peak);
      tops[half] = ptx::rounded_product(peak, units_[half]);
      merged_[half].largest = ptx::max(merged_[half].largest, tops[half]);
      // A row that sees no key here must not compute -inf - -inf.
      if (peak == -ptx::infinity()) peak = 0;
    }
    if (ptx::any_lane(outgrows(tops[0], 0) || outgrows(tops[1], 1))) move_row_max(tops, out);
    if (ptx::any_lane(is_huge(peaks, 0) || is_huge(peaks, 1))) subtract_huge_peaks(logits, peaks);

    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      offsets_[half] = ptx::fused(-peaks.values[half], units_[half] * kLog2E, kLog2OfTop);
      weights_[half] = ptx::exp2(ptx::fused(above_row_max(tops[half], half), kLog2E, -kLog2OfTop));
    }
  }

  /// Then turns the logits into P in place, not yet rounded.
  template <int kColumns>
  FOVEAL_DEVICE void exponentiate(Accumulator<kColumns>& logits) const {
    logits.for_each([&](float& logit, int half, int /*slot*/) {
      logit = ptx::exp2(ptx::fused(logit, units_[half] * kLog2E, offsets_[half]));
    });
  }

  /// `part` is the latest P times the channels of (V, 1) from kFirst on.
  template <int kFirst, int kChannels, int kWidth>
  FOVEAL_DEVICE void add(Accumulator<kChannels>& out, const Accumulator<kWidth>& part) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int slot = 0; slot < lesser(kWidth, kChannels - kFirst) / 4; ++slot)
        out(half, kFirst / 4 + slot) += weights_[half] * part(half, slot);
      if constexpr (kFirst + kWidth > kChannels)
        merged_[half].sum += weights_[half] * part(half, (kChannels - kFirst) / 4);
    }
  }

 private:
  /// The largest power of two that an e4m3 holds.
  static constexpr float kLog2OfTop = 8;
  static constexpr float kSlack = 8 * kLn2;

  [[nodiscard]] FOVEAL_DEVICE bool outgrows(float top, int half) const {
    return top - merged_[half].row_max > kSlack;
  }

  [[nodiscard]] FOVEAL_DEVICE float above_row_max(float score, int half) const {
    const float row_max = merged_[half].row_max;
    return score - (row_max == -ptx::infinity() ? 0 : row_max);
  }

  /// m' = t and (O, l) *= exp(m - m'), in the rows that have outgrown m.
  template <int kChannels>
  FOVEAL_DEVICE void move_row_max(const float (&tops)[2], Accumulator<kChannels>& out) {
    float shrink[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = merged_[half].row_max;
      if (outgrows(tops[half], half)) merged_[half].row_max = tops[half];
      shrink[half] = ptx::exp2(above_row_max(previous, half) * kLog2E);
      merged_[half].sum *= shrink[half];
    }
    out.scale_rows(shrink);
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_huge(const Peaks& peaks, int half) const {
    return ptx::abs(peaks.values[half]) * units_[half] > kHugeScore;
  }

  /// S -= t in the rows whose t is huge; see kHugeScore. The other rows subtract 0.
  template <int kColumns>
  FOVEAL_DEVICE void subtract_huge_peaks(Accumulator<kColumns>& logits, Peaks& peaks) const {
    const float huge[] = {is_huge(peaks, 0) ? peaks.values[0] : 0, is_huge(peaks, 1) ? peaks.values[1] : 0};
    logits.for_each([&](float& logit, int half, int /*slot*/) { logit -= huge[half]; });
    peaks.values[0] -= huge[0], peaks.values[1] -= huge[1];
  }

  float units_[2];
  /// For the latest tile: log2(256 / exp(t)), and exp(t - m) / 256.
  float offsets_[2] = {};
  float weights_[2] = {};
};

}  // namespace foveal
