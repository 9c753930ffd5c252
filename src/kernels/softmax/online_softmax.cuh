// The online softmax of FlashAttention, with a lazy row max. For each tile of scores S:
//
//   m' = max(m, rowmax(S)), but only if that exceeds m by kSlack
//   P  = exp(S - m')
//   l' = exp(m - m') * l + rowsum(P)
//   O' = exp(m - m') * O + P V
//
// The result is O / l, and LSE = m + log(l). Any m near the maximum gives the same result, so most tiles keep
// theirs, and need no shuffle and no rescaling of O.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/scores/attention.h"
#include "kernels/softmax/peaks.cuh"
#include "kernels/softmax/results.h"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal {

/// Tracks a thread's two rows.
///
/// A warp takes each branch together, but no branch changes the bits of a row that did not need it.
///
/// P is rounded to the type `P` before it meets V. In a peaked row, the rounding of one element would be an
/// error of the whole output. So O is divided by a sum that has each peak's element as it was rounded. The
/// LSE has the exact sum.
///
/// With kLargestScore it also notes each row's largest score, which changes no other bit.
template <class P, bool kLargestScore = false>
class OnlineSoftmax {
 public:
  /// The keys that the output adds up between carries; see tiles/carry.cuh. The backward subtracts dO . O
  /// from numbers that are nearly equal to it if V has a mean, so the output needs more bits than it keeps.
  static constexpr int kChunkKeys = kSame<P, f16> ? 1024 : 4096;

  FOVEAL_DEVICE explicit OnlineSoftmax(LogitUnit unit = {}) : unit_(unit) {}

  FOVEAL_DEVICE void restart() { *this = OnlineSoftmax(unit_); }

  /// This thread's part of rowsum(P) for one tile.
  using Sums = Vector<float, 2>;

  /// Turns logits into P in place. `rescale` must follow.
  template <int kColumns>
  FOVEAL_DEVICE Sums step(Accumulator<kColumns>& logits) {
    Peaks peaks = find_peaks(logits);
    note(peaks);
    moved_ = ptx::any_lane(is_outgrown(peaks));
    if (moved_) move_row_max(logits, peaks);
    return exponentiate(logits, peaks, {offset(0), offset(1)});
  }

  /// The same for Hopper, which compares three integers in one instruction. That finds a peak unless it is
  /// negative, so a warp gives up after its first negative peak, and does not try in a `masked` tile.
  template <int kColumns>
  FOVEAL_DEVICE Sums step_by_bits(Accumulator<kColumns>& logits, bool masked) {
    Peaks peaks;
    if (masked || negative_lanes_ != 0) {
      peaks = find_peaks(logits);
    } else {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        peaks.values[half] = ptx::infinity_if_negative(fold_row(logits, half, ptx::max_if_positive));
    }
    moved_ = ptx::any_lane(peaks.values[0] > limit_[0] || peaks.values[1] > limit_[1]);
    if (moved_) {
      const u32 negative = ptx::lanes_where(ptx::max(peaks.values[0], peaks.values[1]) == ptx::infinity());
      if (negative != 0) peaks = find_peaks(logits), negative_lanes_ = negative;
      note(peaks);
      move_row_max(logits, peaks);
    } else {
      note(peaks);
    }
    return exponentiate(logits, peaks, offset_);
  }

  /// `step` and `rescale` for all of a warp's strips. The one branch comes first, so that the compiler can
  /// overlap the exponentials with a product that follows.
  template <int kStrips, int kColumns, class Out>
  FOVEAL_DEVICE static void step_and_rescale(OnlineSoftmax (&strips)[kStrips],
                                             Accumulator<kColumns> (&logits)[kStrips], Out (&out)[kStrips]) {
    Peaks peaks[kStrips];
    bool outgrown = false;
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      peaks[i] = find_peaks(logits[i]);
      strips[i].note(peaks[i]);
      outgrown |= strips[i].is_outgrown(peaks[i]);
    }
    if (ptx::any_lane(outgrown)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        strips[i].move_row_max(logits[i], peaks[i]);
        out[i].scale_rows(strips[i].shrink_);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i)
      strips[i].exponentiate(logits[i], peaks[i], {strips[i].offset(0), strips[i].offset(1)});
  }

  /// A shortcut that finds no peaks. It computes P with the row max as it stands, and the tile's `sums`
  /// betray a score that comes near to outgrowing it. If it returns true in all lanes, `accept` those sums.
  /// Otherwise start again from the logits with `step`, which gives the other rows the same bits.
  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE bool try_step(Accumulator<kColumns>& logits, Sums& sums) const {
    static_assert(kSame<P, float>, "with no peaks, the caller must use count_rounding");
    make_exponents(logits,
                   {ptx::rounded_product(row_max_[0], -kLog2E), ptx::rounded_product(row_max_[1], -kLog2E)});
    sums = exp2_and_sum(logits);
    return sums.values[0] + sums.values[1] <= kLargestP / 2;
  }

  /// l += rowsum(P)
  FOVEAL_DEVICE void accept(const Sums& sums) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) sum_[half] = ptx::rounded_sum(sum_[half], sums.values[half]);
  }

  /// Counts what rounding added to all of a tile's P. A product with ones sums the rounded elements.
  template <class Element, int kColumns>
  FOVEAL_DEVICE void count_rounding(const Operand<Element, kColumns>& p, const Sums& sums) {
    static_assert(kSame<P, float>, "otherwise the peaks would count twice");
    // Each lane of a quad gets the whole row's sum, and answers for a quarter of it.
    const u32 quarters = kSame<Element, bf16> ? 0x3e803e80 : 0x34003400;
    Accumulator<8> rounded{};
    FOVEAL_UNROLL
    for (const auto& block : p.blocks) ptx::mma<Element>(rounded.values, block, quarters, quarters);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      rounding_[half] = ptx::rounded_sum(rounding_[half], rounded(half, 0) - sums.values[half]);
  }

  /// In place of `step`, for a warp that has other channels of the same rows: it takes their m.
  FOVEAL_DEVICE void follow(const float (&row_max)[2]) {
    moved_ = ptx::any_lane(row_max[0] != row_max_[0] || row_max[1] != row_max_[1]);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = row_max_[half];
      row_max_[half] = row_max[half];
      shrink_[half] = shrink_from(previous, half);
    }
  }

  /// What such a warp needs besides for its epilogue. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE Vector<float, 4> shared_sums() const {
    return {{sum(0), sum(1), quad_sum(rounding_[0]), quad_sum(rounding_[1])}};
  }

  FOVEAL_DEVICE void adopt_sums(const Vector<float, 4>& sums) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      sum_[half] = lane_in_quad() == 0 ? sums.values[half] : 0;
      rounding_[half] = lane_in_quad() == 0 ? sums.values[2 + half] : 0;
    }
  }

  /// Whether this lane may try the shortcut: its rows have seen a key, and no huge score.
  [[nodiscard]] FOVEAL_DEVICE bool is_settled() const {
    return ptx::max(ptx::abs(row_max_[0]), ptx::abs(row_max_[1])) <= kHugeScore;
  }

  /// Whether the latest tile may have moved a row max in this warp.
  [[nodiscard]] FOVEAL_DEVICE bool has_moved() const { return moved_; }

  /// O *= exp(m - m')
  template <int kColumns>
  FOVEAL_DEVICE void rescale(Accumulator<kColumns>& out) const {
    if (moved_) out.scale_rows(shrink_);
  }

  /// foveal::carry_over for the output, once it is rescaled, and for the row sums, which go to `own_room`.
  template <class Room, int kColumns, class Progress>
  FOVEAL_DEVICE void carry_over(Room& room, LocalPieces<1>& own_room, Accumulator<kColumns>& out,
                                Progress progress) {
    if (!progress.ends_chunk()) return;
    float factors[2] = {};
    if (progress.has_carry()) {
      const FourWords earlier = own_room.read(0);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        factors[half] = shrink_from(ptx::as_float(earlier.values[half]), half);
        sum_[half] += ptx::as_float(earlier.values[2 + half]) * factors[half];
      }
    }
    foveal::carry_over(room, out, progress, factors);
    if (progress.goes_on()) {
      own_room.write(0, {{ptx::as_bits(row_max_[0]), ptx::as_bits(row_max_[1]), ptx::as_bits(sum_[0]),
                          ptx::as_bits(sum_[1])}});
      sum_[0] = sum_[1] = 0;
    }
  }

  /// l, the sum of a row's P so far. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float sum(int half) const { return quad_sum(sum_[half]); }

  /// l / (l + what rounding added to P), which corrects O for that rounding. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float rounding_gain(int half, float sum) const {
    const float rounding = quad_sum(rounding_[half]);
    return rounding == 0 ? 1 : ptx::fused(-rounding, ptx::reciprocal(sum + rounding), 1);
  }

  [[nodiscard]] FOVEAL_DEVICE float row_max(int half) const { return row_max_[half]; }

  /// All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE PartStats stats(int half) const {
    return {row_max_[half], sum(half),
            kLargestScore ? ptx::rounded_product(quad_max(largest_[half]), unit_.value) : 0};
  }

  /// O *= gain / (l + exp(sink - m)), where a sink of -inf is none. An empty row stays zero.
  template <int kColumns>
  FOVEAL_DEVICE void normalise(Accumulator<kColumns>& out, const float (&sinks)[2], float gain) {
    float factors[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = row_max_[half];
      const float sink = sinks[half];
      row_max_[half] = ptx::max(previous, sink);
      const float shrink = shrink_from(previous, half);
      const float of_keys = sum(half);
      const float total = of_keys * shrink + shrink_from(sink, half);
      sum_[half] = total == 0 ? 1 : total;
      factors[half] = gain * rounding_gain(half, of_keys) * shrink * ptx::reciprocal(sum_[half]);
    }
    out.scale_rows(factors);
  }

  /// After `normalise`, stores the LSE and stats of this thread's rows.
  template <bool kPacked>
  FOVEAL_DEVICE void store(const Rows& lse, const Rows& stats, const QueryRows<kPacked>& rows) const {
    // Every lane of a quad knows both rows' terms, so lanes 0 and 1 store a row each.
    const int half = lane_in_quad();
    if (half >= 2 || !rows.exists(half)) return;
    rows.stats_place(lse, stats, half)
        .store(half == 0 ? row_max_[0] : row_max_[1], ptx::log2(half == 0 ? sum_[0] : sum_[1]) * kLn2);
  }

 private:
  /// exp(kSlack<float>), for try_step.
  static constexpr float kLargestP = 256;

  FOVEAL_DEVICE void note(const Peaks& peaks) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2 && kLargestScore; ++half)
      largest_[half] = ptx::max(largest_[half], peaks.values[half]);
  }

  /// m + kSlack, as a logit. A huge m has no slack: every key counts as outgrowing it.
  [[nodiscard]] FOVEAL_DEVICE float limit(int half) const {
    const float usual = ptx::rounded_product(row_max_[half] + kSlack<P>, unit_.reciprocal);
    return ptx::abs(row_max_[half]) > kHugeScore ? -ptx::infinity() : usual;
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_outgrown(const Peaks& peaks) const {
    const float limits[] = {limit(0), limit(1)};
    return peaks.values[0] > limits[0] || peaks.values[1] > limits[1];
  }

  /// m' = max(m, rowmax(S)) and l *= exp(m - m'), in the rows that have outgrown m.
  template <int kColumns>
  FOVEAL_DEVICE void move_row_max(Accumulator<kColumns>& logits, Peaks& peaks) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = row_max_[half];
      const float peak = quad_max(peaks.values[half]);
      if (peak > limit(half)) row_max_[half] = ptx::max(previous, ptx::rounded_product(peak, unit_.value));
      limit_[half] = limit(half);
      offset_[half] = offset(half);
      shrink_[half] = shrink_from(previous, half);
      sum_[half] *= shrink_[half];
      rounding_[half] *= shrink_[half];
    }
    if (ptx::any_lane(is_huge(0) || is_huge(1))) subtract_huge_row_max(logits, peaks);
  }

  /// S -= m in the rows whose m is huge; see kHugeScore. The other rows subtract 0.
  template <int kColumns>
  FOVEAL_DEVICE void subtract_huge_row_max(Accumulator<kColumns>& logits, Peaks& peaks) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool huge = is_huge(half);
      const float unit = huge ? unit_.value : 1;
      const float per_unit = huge ? unit_.reciprocal : 1;
      const float row_max = huge ? row_max_[half] : 0;
      const auto subtract = [&](float& logit) {
        logit = ptx::rounded_product(ptx::rounded_product(logit, unit) - row_max, per_unit);
      };
      FOVEAL_UNROLL
      for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) subtract(logits(half, slot));
      subtract(peaks.values[half]);
    }
  }

  /// -m * log2(e), or 0 if m has been subtracted already or the row has seen no key.
  [[nodiscard]] FOVEAL_DEVICE float offset(int half) const {
    return ptx::abs(row_max_[half]) > kHugeScore ? 0 : ptx::rounded_product(row_max_[half], -kLog2E);
  }

  /// (S - m) * log2(e)
  template <int kColumns>
  FOVEAL_DEVICE void make_exponents(Accumulator<kColumns>& logits, const float (&offsets)[2]) const {
    logits.for_each([&](float& logit, int half, int /*slot*/) {
      logit = ptx::fused(logit, unit_.times_log2e, offsets[half]);
    });
  }

  template <int kColumns>
  FOVEAL_DEVICE static Sums exp2_and_sum(Accumulator<kColumns>& exponents) {
    Sums sums{};
    exponents.for_each([&](float& value, int half, int slot) {
      value = ptx::exp2(value);
      sums.values[half] = slot == 0 ? value : sums.values[half] + value;
    });
    return sums;
  }

  /// P = exp(S - m)
  template <int kColumns>
  FOVEAL_DEVICE Sums exponentiate(Accumulator<kColumns>& logits, const Peaks& peaks,
                                  const float (&offsets)[2]) {
    make_exponents(logits, offsets);
    if constexpr (!kSame<P, float>) {
      const auto at_peak = [&](int half) {
        return ptx::exp2(ptx::fused(peaks.values[half], unit_.times_log2e, offsets[half]));
      };
      const float exact[] = {at_peak(0), at_peak(1)};
      const u32 rounded = ptx::pack<P>(exact[0], exact[1]);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        rounding_[half] = ptx::rounded_sum(rounding_[half], ptx::unpack<P>(rounded, half) - exact[half]);
    }
    const Sums sums = exp2_and_sum(logits);
    accept(sums);
    return sums;
  }

  /// exp(earlier - m)
  [[nodiscard]] FOVEAL_DEVICE float shrink_from(float earlier, int half) const {
    return ptx::exp2(above(earlier, row_max_[half]) * kLog2E);
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_huge(int half) const {
    return ptx::abs(row_max_[half]) > kHugeScore && row_max_[half] != -ptx::infinity();
  }

  LogitUnit unit_;
  float row_max_[2] = {-ptx::infinity(), -ptx::infinity()};
  /// Copies of `limit` and `offset`, which save `step_by_bits` 3%. The other steps have no registers for
  /// them.
  float limit_[2] = {-ptx::infinity(), -ptx::infinity()};
  float offset_[2] = {};
  /// This thread's columns only, until `normalise`.
  float sum_[2] = {};
  /// What rounding has added to the elements of P at this thread's peaks.
  float rounding_[2] = {};
  float shrink_[2] = {};
  /// As a logit, among this thread's columns.
  float largest_[2] = {-ptx::infinity(), -ptx::infinity()};
  /// The same in every lane of a warp.
  bool moved_ = false;
  u32 negative_lanes_ = 0;
};

}  // namespace foveal
