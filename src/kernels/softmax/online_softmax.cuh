// The softmax of rows that arrive one tile at a time.
#pragma once

#include "kernels/ptx/mma.cuh"
#include "kernels/scores/attention.h"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal {

/// Tracks a thread's two rows. Weights are exp(score - row_max). The row_max need not be the maximum,
/// only near it, so it stays put until a score outgrows it by kSlack. Most tiles then need no shuffle and no
/// rescaling of the output.
///
/// A warp takes each branch together, but no branch changes the bits of a row that did not need it.
///
/// The product with V rounds the weights to `P`. In a peaked row, the rounding of one weight would be an
/// error of the whole output. So the output is divided by a sum that has each thread's heaviest weight in
/// each tile as it was rounded. The LSE has the exact sum.
template <class P>
class OnlineSoftmax {
 public:
  /// The keys that the output adds up between carries; see tiles/carry.cuh. The backward subtracts dO . O
  /// from numbers that are nearly equal to it if V has a mean, so the output needs more bits than it keeps.
  static constexpr int kChunkKeys = kSame<P, f16> ? 1024 : 4096;

  /// Scores are logits times `unit`, which is positive.
  FOVEAL_DEVICE explicit OnlineSoftmax(float unit = 1) : unit_(unit) {}

  /// This thread's sums of one tile's weights.
  using Sums = Vector<float, 2>;

  /// Turns logits into weights in place.
  template <int kColumns>
  FOVEAL_DEVICE Sums step(Accumulator<kColumns>& logits) {
    float peaks[2] = {own_peak(logits, 0), own_peak(logits, 1)};
    return step(logits, peaks);
  }

  /// The same for Hopper, which finds a peak in half the instructions unless it is negative. Once one has
  /// been, the warp stops trying.
  template <int kColumns>
  FOVEAL_DEVICE Sums step_by_bits(Accumulator<kColumns>& logits) {
    float peaks[2] = {};
    if (negative_lanes_ == 0) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) peaks[half] = fold_row(logits, half, ptx::max_if_positive);
      negative_lanes_ = ptx::lanes_where(ptx::has_sign(peaks[0], peaks[1]));
    }
    if (negative_lanes_ != 0) peaks[0] = own_peak(logits, 0), peaks[1] = own_peak(logits, 1);
    return step(logits, peaks);
  }

  /// `step` and `rescale` for all of a warp's strips. Its branches come first, so that the compiler can
  /// overlap the exponentials with a product that follows.
  template <int kStrips, int kColumns, class Out>
  FOVEAL_DEVICE static void step_and_rescale(OnlineSoftmax (&strips)[kStrips],
                                             Accumulator<kColumns> (&logits)[kStrips], Out (&out)[kStrips]) {
    float peaks[kStrips][2];
    bool unusual = false;
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i) {
      peaks[i][0] = own_peak(logits[i], 0), peaks[i][1] = own_peak(logits[i], 1);
      unusual |= strips[i].is_outgrown(peaks[i]) || strips[i].huge_lanes_ != 0;
    }
    if (ptx::any_lane(unusual)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrips; ++i) {
        strips[i].move_row_max(peaks[i]);
        out[i].scale_rows(strips[i].shrink_);
        strips[i].make_exponents(logits[i], peaks[i]);
      }
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < kStrips; ++i) strips[i].template make_exponents<false>(logits[i], peaks[i]);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kStrips; ++i) strips[i].exponentiate(logits[i], peaks[i]);
  }

  /// A shortcut that finds no maximum. It weighs by the row_maxes as they stand, and the tile's `sums`
  /// betray a score that comes near to outgrowing one. If it returns true in all lanes, `accept` those;
  /// otherwise start again from the logits with `step`, which gives the other rows the same bits.
  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE bool try_step(Accumulator<kColumns>& logits, Sums& sums) const {
    static_assert(kSame<P, float>, "with no peaks, the caller must use count_rounding");
    logits.for_each([&](float& logit, int half, int /*slot*/) { logit = usual_exponent(logit, half); });
    sums = exp2_and_sum(logits);
    return sums.values[0] + sums.values[1] <= kLargestP / 2;
  }

  FOVEAL_DEVICE void accept(const Sums& sums) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) sum_[half] = ptx::rounded_sum(sum_[half], sums.values[half]);
  }

  /// Counts what rounding added to all of a tile's weights. A product with ones sums them as they were
  /// rounded.
  template <class Element, int kColumns>
  FOVEAL_DEVICE void count_rounding(const Operand<Element, kColumns>& weights, const Sums& sums) {
    static_assert(kSame<P, float>, "otherwise the heaviest weights would count twice");
    // Each lane of a quad gets the whole row's sum, and answers for a quarter of it.
    const u32 quarters = kSame<Element, bf16> ? 0x3e803e80 : 0x34003400;
    Accumulator<8> rounded{};
    FOVEAL_UNROLL
    for (const auto& block : weights.blocks) ptx::mma<Element>(rounded.values, block, quarters, quarters);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      rounding_[half] = ptx::rounded_sum(rounding_[half], rounded(half, 0) - sums.values[half]);
  }

  /// Whether this lane may try the shortcut: its rows have seen a key, and no huge score.
  [[nodiscard]] FOVEAL_DEVICE bool is_settled() const {
    return ptx::max(ptx::abs(row_max_[0]), ptx::abs(row_max_[1])) <= kHugeScore;
  }

  /// Whether the latest tile moved a row_max in this warp.
  [[nodiscard]] FOVEAL_DEVICE bool has_moved() const { return moved_; }

  /// Brings a sum of earlier tiles' weighted values into line with the latest weights.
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

  /// The sum of a row's weights so far. All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE float sum(int half) const { return quad_sum(sum_[half]); }

  /// What turns a row's output into one whose weights add up to `sum`, although they were rounded. All lanes
  /// take part.
  [[nodiscard]] FOVEAL_DEVICE float rounding_gain(int half, float sum) const {
    const float rounding = quad_sum(rounding_[half]);
    return rounding == 0 ? 1 : 1 - rounding * ptx::reciprocal(sum + rounding);
  }

  [[nodiscard]] FOVEAL_DEVICE float row_max(int half) const { return row_max_[half]; }

  /// Completes the row sums, adds the sink (-inf for none) and divides by them. An empty row stays zero.
  template <int kColumns>
  FOVEAL_DEVICE void normalise(Accumulator<kColumns>& out, float sink, float gain) {
    float factors[2];
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = row_max_[half];
      row_max_[half] = ptx::max(previous, sink);
      const float shrink = shrink_from(previous, half);
      const float of_keys = sum(half);
      const float total = of_keys * shrink + shrink_from(sink, half);
      sum_[half] = total == 0 ? 1 : total;
      factors[half] = gain * rounding_gain(half, of_keys) * shrink * ptx::reciprocal(sum_[half]);
    }
    out.scale_rows(factors);
  }

  /// After `normalise`, stores the LSE and stats of this thread's rows `row` and `row + 8` of a sequence.
  FOVEAL_DEVICE void store(const Rows& lse, const Rows& stats, const rules::Sequence& sequence, int head,
                           int row) const {
    // Every lane of a quad knows both rows' terms, so lanes 0 and 1 store a row each.
    const int half = lane_in_quad();
    if (half >= 2 || row + 8 * half >= sequence.queries.length) return;
    StatsPlace(lse, stats, sequence, head, sequence.queries.start + row + 8 * half)
        .store(half == 0 ? row_max_[0] : row_max_[1], ptx::log2(half == 0 ? sum_[0] : sum_[1]) * kLn2);
  }

 private:
  /// Weights stay under 2^8, well inside fp16's range.
  static constexpr float kLargestP = 256;
  static constexpr float kSlack = 8 * kLn2;

  template <int kColumns>
  FOVEAL_DEVICE Sums step(Accumulator<kColumns>& logits, float (&peaks)[2]) {
    moved_ = ptx::any_lane(is_outgrown(peaks));
    if (moved_) move_row_max(peaks);
    make_exponents(logits, peaks);
    return exponentiate(logits, peaks);
  }

  template <int kColumns>
  [[nodiscard]] FOVEAL_DEVICE static float own_peak(const Accumulator<kColumns>& logits, int half) {
    return fold_row(logits, half, [](float a, float b, float c) { return ptx::max(a, ptx::max(b, c)); });
  }

  /// Reduces this thread's part of a row, three numbers at a time.
  template <int kColumns, class Choose>
  [[nodiscard]] FOVEAL_DEVICE static float fold_row(const Accumulator<kColumns>& logits, int half,
                                                    Choose choose) {
    // Two chains, so that each comparison need not wait for the last.
    float chains[2] = {logits(half, 0), logits(half, 1)};
    FOVEAL_UNROLL
    for (int slot = 2; slot + 2 < Accumulator<kColumns>::kSlots; slot += 2)
      chains[slot / 2 % 2] = choose(chains[slot / 2 % 2], logits(half, slot), logits(half, slot + 1));
    constexpr int kLast = Accumulator<kColumns>::kSlots - 1;
    return choose(choose(chains[0], logits(half, kLast - 1), logits(half, kLast)), chains[1], chains[1]);
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_outgrown(int half, float peak) const {
    return ptx::rounded_product(peak, unit_) - row_max_[half] > kSlack;
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_outgrown(const float (&peaks)[2]) const {
    return is_outgrown(0, peaks[0]) || is_outgrown(1, peaks[1]);
  }

  FOVEAL_DEVICE void move_row_max(const float (&peaks)[2]) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float previous = row_max_[half];
      const float peak = quad_max(peaks[half]);
      if (is_outgrown(half, peak)) row_max_[half] = ptx::rounded_product(peak, unit_);
      shrink_[half] = shrink_from(previous, half);
      sum_[half] *= shrink_[half];
      rounding_[half] *= shrink_[half];
    }
    huge_lanes_ = ptx::lanes_where(is_huge(0) || is_huge(1));
  }

  /// A row that has seen no key must not compute inf - inf.
  [[nodiscard]] FOVEAL_DEVICE float scaled_max(int half) const {
    return ptx::rounded_product(ptx::max(row_max_[half], -kHugeScore), -kLog2E);
  }

  /// (score - row_max) * log2(e), in one instruction.
  [[nodiscard]] FOVEAL_DEVICE float usual_exponent(float logit, int half) const {
    return ptx::fused(logit, unit_ * kLog2E, scaled_max(half));
  }

  /// Turns logits and their peaks into exponents. The branch also keeps ptxas from putting these
  /// multiplications after the wait for a product that should hide them, which costs 3 to 5%.
  template <bool kMayBeHuge = true, int kColumns>
  FOVEAL_DEVICE void make_exponents(Accumulator<kColumns>& logits, float (&peaks)[2]) const {
    const auto apply = [&](auto exponent) {
      logits.for_each([&](float& logit, int half, int /*slot*/) { logit = exponent(logit, half); });
      peaks[0] = exponent(peaks[0], 0), peaks[1] = exponent(peaks[1], 1);
    };
    if (kMayBeHuge && huge_lanes_ != 0) {
      // A huge row_max is subtracted first, or its product would leave a residue. Other rows subtract 0.
      float units[2], row_maxes[2], factors[2], addends[2];
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool huge = is_huge(half);
        units[half] = huge ? unit_ : 1, row_maxes[half] = huge ? row_max_[half] : 0;
        factors[half] = huge ? kLog2E : unit_ * kLog2E, addends[half] = huge ? 0 : scaled_max(half);
      }
      apply([&](float logit, int half) {
        const float excess = ptx::rounded_product(logit, units[half]) - row_maxes[half];
        return ptx::fused(excess, factors[half], addends[half]);
      });
    } else {
      apply([&](float logit, int half) { return usual_exponent(logit, half); });
    }
  }

  /// P = exp2(exponent), and this thread's sums of it.
  template <int kColumns>
  FOVEAL_DEVICE static Sums exp2_and_sum(Accumulator<kColumns>& exponents) {
    Sums sums;
    exponents.for_each([&](float& value, int half, int slot) {
      value = ptx::exp2(value);
      sums.values[half] = slot == 0 ? value : sums.values[half] + value;
    });
    return sums;
  }

  template <int kColumns>
  FOVEAL_DEVICE Sums exponentiate(Accumulator<kColumns>& exponents, const float (&peaks)[2]) {
    if constexpr (!kSame<P, float>) {
      const float heaviest[] = {ptx::exp2(peaks[0]), ptx::exp2(peaks[1])};
      const u32 rounded = ptx::pack<P>(heaviest[0], heaviest[1]);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float added = ptx::unpack<P>(rounded, half) - heaviest[half];
        rounding_[half] = ptx::rounded_sum(rounding_[half], added);
      }
    }
    const Sums sums = exp2_and_sum(exponents);
    accept(sums);
    return sums;
  }

  /// exp(earlier - row_max). A row that has seen no key yet must not compute -inf - -inf.
  [[nodiscard]] FOVEAL_DEVICE float shrink_from(float earlier, int half) const {
    return ptx::exp2((earlier - (row_max_[half] == -ptx::infinity() ? 0 : row_max_[half])) * kLog2E);
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_huge(int half) const {
    return ptx::abs(row_max_[half]) > kHugeScore && row_max_[half] != -ptx::infinity();
  }

  float unit_;
  float row_max_[2] = {-ptx::infinity(), -ptx::infinity()};
  /// This thread's columns only, until `normalise`.
  float sum_[2] = {};
  /// What rounding has added to this thread's heaviest weights.
  float rounding_[2] = {};
  float shrink_[2] = {};
  /// The same in every lane of a warp.
  bool moved_ = false;
  u32 huge_lanes_ = 0;
  u32 negative_lanes_ = 0;
};

}  // namespace foveal
