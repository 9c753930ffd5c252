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
#include "kernels/softmax/fp8_exponentials.cuh"
#include "kernels/softmax/peaks.cuh"

namespace foveal {

/// Tracks a thread's two rows. All lanes make every call, and no branch changes the bits of a row that did
/// not need it.
///
/// A tile goes through `step`, `weights` and `add`. The next tile's step may come between the last two.
template <bool kLargestScore>
class Fp8Softmax : public MergedRows {
 public:
  /// What turns each row's logits into scores. Both are positive.
  FOVEAL_DEVICE Fp8Softmax(float upper_unit, float lower_unit) : rows_{{upper_unit}, {lower_unit}} {}

  /// Finds t, and brings O to the new m.
  template <int kColumns, int kChannels>
  FOVEAL_DEVICE void step(Accumulator<kColumns>& logits, Accumulator<kChannels>& out) {
    take_peaks(find_peaks(logits));
    const float tops[] = {top(0), top(1)};
    note_largest();
    const float size = ptx::max(ptx::abs(tops[0]), ptx::abs(tops[1]));
    unpromising_lanes_ = ptx::lanes_where(ptx::max(ptx::max(-tops[0], -tops[1]), size - kHugeScore) >= 0);
    const float growth = ptx::max(tops[0] - merged_[0].row_max, tops[1] - merged_[1].row_max);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      rows_[half].lift = ptx::rounded_product(merged_[half].row_max, -kLog2E);
    if (ptx::any_lane(ptx::max(growth - kSlack<float>, size - kHugeScore) > 0))
      move_row_max(out), subtract_huge_peaks(logits);
  }

  /// Those whose latest t was huge, or not positive. `try_step` is only for a warp that has none.
  [[nodiscard]] FOVEAL_DEVICE u32 unpromising_lanes() const { return unpromising_lanes_; }

  /// A shortcut with half the comparisons; see ptx::max_if_positive. If a t is negative or huge, or m must
  /// move, it returns false and `step` must follow.
  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE bool try_step(const Accumulator<kColumns>& logits) {
    take_peaks({{fold_row(logits, 0, ptx::max_if_positive), fold_row(logits, 1, ptx::max_if_positive)}});
    // As unsigned integers, negative floats are the largest.
    const auto fails = [&](int half) {
      return ptx::as_bits(rows_[half].peak) > ptx::as_bits(rows_[half].limit);
    };
    const bool failures[] = {fails(0), fails(1)};
    if (ptx::any_lane(failures[0] || failures[1])) return false;
    note_largest();
    return true;
  }

  /// P
  template <int kColumns>
  FOVEAL_DEVICE Operand<e4m3, kColumns> weights(const Accumulator<kColumns>& logits) {
    float offsets[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      offsets[half] = ptx::fused(-row.peak, row.unit * kLog2E, kLog2OfTop);
      row.weight = ptx::exp2(row.lift - offsets[half]);
    }
    // The exponential unit alone would take as long as both products, so it gets only one of the rows.
    return to_fp8_operand(logits, [&](const float (&four)[4], int half) {
      const float unit = rows_[half].unit * kLog2E;
      return half == 0 ? e4m3_powers_by_bits(four, unit, offsets[0]) : e4m3_powers(four, unit, offsets[1]);
    });
  }

  /// `part` is P times the channels of (V, 1) from kFirst on. Those before kEnd are added.
  template <int kFirst, int kEnd, int kChannels, int kWidth>
  FOVEAL_DEVICE void add(Accumulator<kChannels>& out, const Accumulator<kWidth>& part) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      FOVEAL_UNROLL
      for (int slot = 0; slot < (lesser(kEnd, kChannels) - kFirst) / 4; ++slot)
        out(half, kFirst / 4 + slot) += rows_[half].weight * part(half, slot);
      if constexpr (kEnd > kChannels)
        merged_[half].sum += rows_[half].weight * part(half, (kChannels - kFirst) / 4);
    }
  }

 private:
  /// The largest power of two that an e4m3 holds.
  static constexpr float kLog2OfTop = 8;

  struct Row {
    float unit;
    /// The latest step's t, as a logit, and the largest that `try_step` takes.
    float peak = 0;
    float limit = 0;
    /// -m log2(e), or (t - m) log2(e) if the logits have lost t already.
    float lift = 0;
    /// exp(t - m) / 256, for the latest P.
    float weight = 0;
  };

  FOVEAL_DEVICE void take_peaks(const Peaks& of_thread) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) rows_[half].peak = quad_max(of_thread.values[half]);
  }

  /// t
  [[nodiscard]] FOVEAL_DEVICE float top(int half) const {
    return ptx::rounded_product(rows_[half].peak, rows_[half].unit);
  }

  FOVEAL_DEVICE void note_largest() {
    FOVEAL_UNROLL
    for (int half = 0; half < 2 && kLargestScore; ++half)
      merged_[half].largest = ptx::max(merged_[half].largest, top(half));
  }

  /// m' = t and (O, l) *= exp(m - m'), in the rows that have outgrown m. So does what is still to be added.
  template <int kChannels>
  FOVEAL_DEVICE void move_row_max(Accumulator<kChannels>& out) {
    float shrink[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      float& row_max = merged_[half].row_max;
      const float previous = row_max;
      if (top(half) - previous - kSlack<float> > 0) row_max = top(half);
      shrink[half] = ptx::exp2(above(previous, row_max) * kLog2E);
      merged_[half].sum *= shrink[half], row.weight *= shrink[half];
      row.lift = ptx::rounded_product(row_max, -kLog2E);
      // A little low, so that `step` decides at the edge.
      row.limit = 0.999F * lesser(row_max + kSlack<float>, kHugeScore) * ptx::reciprocal(row.unit);
    }
    out.scale_rows(shrink);
  }

  /// S -= t in the rows whose t is huge; see kHugeScore. The other rows subtract 0, and so does one that sees
  /// no key here.
  template <int kColumns>
  FOVEAL_DEVICE void subtract_huge_peaks(Accumulator<kColumns>& logits) {
    float huge[2] = {};
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float score = top(half);
      if (!(ptx::abs(score) > kHugeScore)) continue;
      huge[half] = score == -ptx::infinity() ? 0 : row.peak;
      row.peak = 0, row.lift = above(score, merged_[half].row_max) * kLog2E;
    }
    logits.for_each([&](float& logit, int half, int /*slot*/) { logit -= huge[half]; });
  }

  Row rows_[2];
  u32 unpromising_lanes_ = ~0U;
};

}  // namespace foveal
