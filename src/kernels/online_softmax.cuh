// The softmax of rows that arrive one tile at a time.
#pragma once

#include "kernels/tiles/store.cuh"

namespace foveal {

/// Tracks a thread's two rows. Weights are exp(score - reference). The reference need not be the maximum,
/// only near it, so it stays put until a score outgrows it by kSlack. Most tiles then need no shuffle and no
/// rescaling of the output.
class OnlineSoftmax {
 public:
  /// Scores are logits times `unit`, which is positive.
  FOVEAL_DEVICE explicit OnlineSoftmax(float unit = 1) : unit_(unit) {}

  /// Turns logits into weights in place.
  template <int kColumns>
  FOVEAL_DEVICE void weigh(Accumulator<kColumns>& logits) {
    const float peak[2] = {own_peak(logits, 0), own_peak(logits, 1)};
    moved_ = ptx::any_lane(is_outgrown_by(peak));
    if (moved_) move_references(peak);
    Exponent exponent = usual_exponent();
    if (huge_) exponent = subtract_references(logits);
    exponentiate(logits, exponent);
  }

  /// The same for a tile after the first, whose peak is seldom needed. A bound on it takes half the
  /// instructions.
  template <int kColumns>
  FOVEAL_DEVICE void weigh_later(Accumulator<kColumns>& logits) {
    moved_ = ptx::any_lane(is_outgrown_by({peak_bound(logits, 0), peak_bound(logits, 1)}));
    if (moved_) move_references({own_peak(logits, 0), own_peak(logits, 1)});
    Exponent exponent = usual_exponent();
    if (huge_) exponent = subtract_references(logits);
    exponentiate(logits, exponent);
  }

  /// `weigh` and `rescale` for all of a warp's strips. Its one branch comes first, so that the compiler can
  /// overlap the exponentials with a product that follows.
  template <int kStrips, int kColumns, class Out>
  FOVEAL_DEVICE static void weigh_and_rescale(OnlineSoftmax (&strips)[kStrips],
                                              Accumulator<kColumns> (&logits)[kStrips], Out (&out)[kStrips]) {
    float peaks[kStrips][2];
    Exponent exponents[kStrips];
    bool unusual = false;
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      peaks[i][0] = strips[i].own_peak(logits[i], 0), peaks[i][1] = strips[i].own_peak(logits[i], 1);
      unusual |= strips[i].is_outgrown_by(peaks[i]) || strips[i].huge_;
      exponents[i] = strips[i].usual_exponent();
    }
    if (ptx::any_lane(unusual)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        strips[i].move_references(peaks[i]);
        out[i].scale_rows(strips[i].shrink_);
        exponents[i] = strips[i].usual_exponent();
        if (strips[i].huge_) exponents[i] = strips[i].subtract_references(logits[i]);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i) strips[i].exponentiate(logits[i], exponents[i]);
  }

  /// A shortcut that finds no maximum. It weighs by the references as they stand and adds the weights to
  /// `sums`, which betray a score that has outgrown its reference. If it returns true in all lanes, `accept`
  /// those; otherwise start again from the logits with `weigh`.
  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE bool try_weighing(Accumulator<kColumns>& logits, float (&sums)[2]) const {
    logits.for_each([&](float& logit, int half, int slot) {
      logit = ptx::exp2(logit * (unit_ * kLog2E) - reference_[half] * kLog2E);
      sums[half] = slot == 0 ? logit : sums[half] + logit;
    });
    return sums[0] + sums[1] <= kLargestWeight;
  }

  FOVEAL_DEVICE void accept(const float (&sums)[2]) { sum_[0] += sums[0], sum_[1] += sums[1]; }

  /// Whether this lane may try the shortcut: its rows have seen a key, and no huge score.
  [[nodiscard]] FOVEAL_DEVICE bool is_settled() const {
    return ptx::max(ptx::abs(reference_[0]), ptx::abs(reference_[1])) <= kHugeScore;
  }

  /// Brings a sum of earlier tiles' weighted values into line with the latest weights.
  template <int kColumns>
  FOVEAL_DEVICE void rescale(Accumulator<kColumns>& out) const {
    if (moved_) out.scale_rows(shrink_);
  }

  /// Completes the row sums, adds the sink (-inf for none) and divides by them. An empty row stays zero.
  template <int kColumns>
  FOVEAL_DEVICE void normalise(Accumulator<kColumns>& out, float sink, float gain) {
    float factors[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = reference_[half];
      reference_[half] = ptx::max(previous, sink);
      const float shrink = ptx::exp2((previous - finite_reference(half)) * kLog2E);
      const float total = sum(half) * shrink + ptx::exp2((sink - finite_reference(half)) * kLog2E);
      sum_[half] = total == 0 ? 1 : total;
      factors[half] = gain * shrink * ptx::reciprocal(sum_[half]);
    }
    out.scale_rows(factors);
  }

  /// The sum of a row's weights so far. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float sum(int half) const { return quad_sum(sum_[half]); }

  [[nodiscard]] FOVEAL_DEVICE float reference(int half) const { return reference_[half]; }

  /// After `normalise`, stores the LSE and stats of this thread's rows `row` and `row + 8` of a sequence.
  FOVEAL_DEVICE void store(const Rows& lse, const Rows& stats, const rules::Sequence& sequence, int head,
                           int row) const {
    // Every lane of a quad knows both rows' terms, so lanes 0 and 1 store a row each.
    const int half = lane_in_quad();
    if (half >= 2 || row + 8 * half >= sequence.queries.length) return;
    StatsPlace(lse, stats, sequence, head, sequence.queries.start + row + 8 * half)
        .store(half == 0 ? reference_[0] : reference_[1], ptx::log2(half == 0 ? sum_[0] : sum_[1]) * kLn2);
  }

 private:
  /// Weights stay under 2^8, well inside fp16's range.
  static constexpr float kLargestWeight = 256;
  static constexpr float kSlack = 8 * kLn2;

  /// A weight is exp2(logit * factor - shift).
  struct Exponent {
    float factor;
    float shift[2];
  };

  [[nodiscard]] FOVEAL_DEVICE bool is_outgrown_by(const float (&peak)[2]) const {
    return peak[0] - reference_[0] > kSlack || peak[1] - reference_[1] > kSlack;
  }

  [[nodiscard]] FOVEAL_DEVICE Exponent usual_exponent() const {
    return {unit_ * kLog2E, {finite_reference(0) * kLog2E, finite_reference(1) * kLog2E}};
  }

  /// For huge scores. Returns the exponent for what it leaves.
  template <int kColumns>
  FOVEAL_DEVICE Exponent subtract_references(Accumulator<kColumns>& logits) const {
    logits.for_each([&](float& logit, int half, int /*slot*/) {
      logit = ptx::rounded_product(logit, unit_) - finite_reference(half);
    });
    return {kLog2E, {}};
  }

  template <int kColumns>
  FOVEAL_DEVICE void exponentiate(Accumulator<kColumns>& logits, const Exponent& exponent) {
    logits.for_each([&](float& logit, int half, int /*slot*/) {
      logit = ptx::exp2(logit * exponent.factor - exponent.shift[half]);
      sum_[half] += logit;
    });
  }

  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE float own_peak(const Accumulator<kColumns>& logits, int half) const {
    // Two chains, so that each comparison need not wait for the last.
    float peaks[2] = {logits(half, 0), logits(half, 1)};
    FOVEAL_UNROLL
    for (int slot = 2; slot < Accumulator<kColumns>::kSlots; ++slot) {
      peaks[slot % 2] = ptx::max(peaks[slot % 2], logits(half, slot));
    }
    return ptx::rounded_product(ptx::max(peaks[0], peaks[1]), unit_);
  }

  /// The peak, or 0 if that is greater.
  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE float peak_bound(const Accumulator<kColumns>& logits, int half) const {
    float peaks[2] = {};
    FOVEAL_UNROLL
    for (int slot = 0; slot < Accumulator<kColumns>::kSlots; slot += 2) {
      peaks[slot / 2 % 2] =
          ptx::max_if_positive(peaks[slot / 2 % 2], logits(half, slot), logits(half, slot + 1));
    }
    return ptx::rounded_product(ptx::max(peaks[0], peaks[1]), unit_);
  }

  FOVEAL_DEVICE void move_references(const float (&peak)[2]) {
    bool huge = false;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = reference_[half];
      reference_[half] = ptx::max(previous, quad_max(peak[half]));
      const float current = finite_reference(half);
      shrink_[half] = ptx::exp2((previous - current) * kLog2E);
      sum_[half] *= shrink_[half];
      huge |= ptx::abs(current) > kHugeScore;
    }
    huge_ = ptx::any_lane(huge);
  }

  /// A row that has seen no key yet must not compute -inf - -inf.
  [[nodiscard]] FOVEAL_DEVICE float finite_reference(int half) const {
    return reference_[half] == -ptx::infinity() ? 0 : reference_[half];
  }

  float unit_;
  float reference_[2] = {-ptx::infinity(), -ptx::infinity()};
  /// This thread's columns only, until `normalise`.
  float sum_[2] = {};
  float shrink_[2] = {};
  /// The same in every lane of a warp.
  bool moved_ = false;
  bool huge_ = false;
};

}  // namespace foveal
