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

  /// A strip's first square in step 0.
  template <class Element>
  [[nodiscard]] FOVEAL_PORTABLE PairSquare<Element>* strip(i64 plane, int index) const {
    return static_cast<PairSquare<Element>*>(data) + plane * steps * squares_in_step() +
           i64{index} * kSquaresInStrip;
  }
};

/// Hopper's forward adds the biases in an order of its own, which would show if they were large and
/// cancelled. So in its copies a bias above this is infinite, which makes the row fail.
inline constexpr float kLargeBias = 1024;

/// A step's key bias over the scale, for the tensor cores. Each key has three bf16 terms, and then zeros.
struct alignas(16) KeyTerms {
  u32 pairs[kStepColumns][4];
};

/// Which of 64 queries in two sequences Hopper's forward could not do.
struct alignas(16) FailedRows {
  u32 strips[4];

  /// For the strip's row `row + 8 * half`.
  FOVEAL_PORTABLE static u32 bit(int row, int sequence, int half) {
    return 1U << (4 * row + 2 * sequence + half);
  }
};

}  // namespace foveal::evoformer
