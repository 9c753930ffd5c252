// Evoformer's two biases, as a pre-pass rewrites them for the kernels.
#pragma once

#include "rules/sequences.h"

namespace foveal::evoformer {

/// The positions that one step streams.
inline constexpr int kStepColumns = 64;

/// A bias or its gradient in the workspace has one plane for each (outer, inner, head) that differs.
struct Planes {
  int outer = 1;
  int inner = 1;
  int heads = 1;

  [[nodiscard]] FOVEAL_PORTABLE i64 count() const { return i64{outer} * inner * heads; }

  [[nodiscard]] FOVEAL_PORTABLE i64 index(const rules::Sequence& sequence, int head) const {
    const i64 entry = i64{outer > 1 ? sequence.outer : 0} * inner + (inner > 1 ? sequence.inner : 0);
    return entry * heads + (heads > 1 ? head : 0);
  }
};

/// A step's key bias, in the order of QueryTerms::position. Keys past the end have -inf, which is all the
/// masking that the kernels need.
struct alignas(16) KeyBias {
  float values[kStepColumns];
};

struct PackedKeyBias {
  KeyBias* data = nullptr;
  Planes planes{};
  int steps = 0;

  [[nodiscard]] FOVEAL_PORTABLE i64 count() const { return planes.count() * steps; }

  [[nodiscard]] FOVEAL_PORTABLE KeyBias* plane(const rules::Sequence& sequence, int head) const {
    return data + planes.index(sequence, head) * steps;
  }
};

/// 16 x 16 pairs as a warp holds them: each lane's 8 values, in pieces of 16 bytes.
template <class Element>
struct alignas(16) PairSquare {
  static constexpr int kInPiece = 16 / sizeof(Element);

  Element pieces[8 / kInPiece][32][kInPiece];
};

/// Squares in the order [plane, step, strip of 16 owned positions, 16 columns of the step], so that a block's
/// share of a step is contiguous. Pairs past the ends are 0.
struct PackedPairs {
  static constexpr int kSquaresInStrip = kStepColumns / 16;

  void* data = nullptr;
  Planes planes{};
  int steps = 0;
  int strips = 0;

  [[nodiscard]] FOVEAL_PORTABLE i64 squares_in_step() const { return i64{strips} * kSquaresInStrip; }
  [[nodiscard]] FOVEAL_PORTABLE i64 count() const { return planes.count() * steps * squares_in_step(); }

  /// The number of a strip, among those of all planes and steps.
  [[nodiscard]] FOVEAL_PORTABLE i64 strip_number(i64 plane, int step, int index) const {
    return (plane * steps + step) * strips + index;
  }

  /// A strip's first square in step 0.
  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE PairSquare<Element>* strip(i64 plane, int index) const {
    return static_cast<PairSquare<Element>*>(data) + strip_number(plane, 0, index) * kSquaresInStrip;
  }
};

/// Hopper's kernels add the biases in an order of their own, which would show if they were large and
/// cancelled. So a row that has a bias above this gets the usual order, like one whose row max is beyond
/// kHugeScore.
inline constexpr float kLargeBias = 1024;
/// A key whose bias is at most this counts as masked. It is far enough down that neither of those can matter.
inline constexpr float kMaskedBias = -4 * kLargeBias;

/// A step's word for each square of a strip, with a FailedRows::bit of sequence 0 for each such row.
struct alignas(16) LargeRows {
  u32 squares[PackedPairs::kSquaresInStrip];

  [[nodiscard]] FOVEAL_PORTABLE u32 all() const { return squares[0] | squares[1] | squares[2] | squares[3]; }
};

/// What the key bias means for one head of one sequence.
struct alignas(16) KeySummary {
  static constexpr int kMostSteps = 64;

  /// A bit for each step of keys. In the others P is 0, but for rows with a large bias or a huge LSE. Where
  /// the backward finds such a row, it sets all the bits.
  u64 live_steps = 0;
  /// If all keys are masked by the same finite bias, that bias. Otherwise 0.
  float common_mask = 0;
  /// All keys are masked, or one has a large bias or NaN.
  bool is_extreme = false;
  /// It is read in whole words, so every byte is written.
  bool unused[3] = {};

  FOVEAL_PORTABLE static u64 all_steps(int steps) { return ~u64{0} >> (kMostSteps - steps); }
};

/// Eight bf16 numbers.
struct alignas(16) AddendRow {
  u32 pairs[4];
};

/// A number for each of 64 positions, for the tensor cores to add to a row or a column. Each is split into
/// three bf16 terms, which meet ones in the other factor:
///
///   a key's row     b0 b1 b2 1  1  1  e 0      e is 0, or the lowest number for a key past the end
///   a query's row   1  1  1  a0 a1 a2 0 0      or with zeros for the ones, to leave the key's number out
struct alignas(16) Addends {
  AddendRow rows[kStepColumns];
};

/// What the packing kernel makes for Hopper's kernels alone.
struct HopperTables {
  /// The key bias over the scale, laid out like it.
  Addends* key_addends = nullptr;
  /// Laid out like the strips of the pair bias's first copy.
  LargeRows* large_rows = nullptr;
  /// [sequences, heads].
  KeySummary* summaries = nullptr;
  /// Two counts that start at 0.
  int* claimed = nullptr;
};

/// Which of 64 queries in two sequences Hopper's forward could not do.
struct alignas(16) FailedRows {
  /// Those that their sums betray, and those that their biases do.
  u32 by_sums[4];
  u32 by_biases[4];

  [[nodiscard]] FOVEAL_PORTABLE u32 in_strip(int strip) const { return by_sums[strip] | by_biases[strip]; }

  FOVEAL_PORTABLE static u32 all_rows(int sequence) { return 0x33333333U << 2 * sequence; }

  /// For the strip's row `row + 8 * half`.
  FOVEAL_PORTABLE static u32 bit(int row, int sequence, int half) {
    return 1U << (4 * row + 2 * sequence + half);
  }
};

}  // namespace foveal::evoformer
