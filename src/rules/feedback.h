// Rounds keys to e4m3 so that their dot products with the queries change little.
//
// Rounding adds an error e to a key, and q.e to its scores. Real queries lie mostly along a few directions,
// so one channel's error can be offset in the channels that are rounded after it. With C = sum of q q^T:
//
//   C = (I + F) D (I + F)^T                   F is strictly upper triangular, by blocks of channels
//   k8[j] = e4m3(k[j] + sum over i of (k[i] - k8[i]) F[i][j])
//
// This is the LDLQ form of GPTQ, with keys in place of weights.
#pragma once

#include "rules/divisor.h"
#include "rules/quantise.h"

namespace foveal::rules {

/// Channels that are rounded together, and so offset none of each other's errors.
inline constexpr int kFeedbackBlock = 8;
/// Four threads hold this many channels, as eight neighbours each.
inline constexpr int kFeedbackSpan = 32;

/// A head's channels fall into groups of this size, each with an F of its own.
constexpr int feedback_group(int head_size) { return lesser(round_up(head_size, kFeedbackSpan), 128); }

/// Turns a channel into its place in the order of rounding, and back. A block has a pair from each thread.
FOVEAL_PORTABLE int feedback_place(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}

/// The queries that make a key head's C, spread over its query heads and their rows.
struct QuerySamples {
  static constexpr int kMost = 1024;

  int rows;
  Divisor heads;

  [[nodiscard]] FOVEAL_PORTABLE int count() const {
    return static_cast<int>(lesser<i64>(i64{rows} * heads, kMost));
  }
  [[nodiscard]] FOVEAL_PORTABLE int row(int sample) const {
    return count() < kMost ? sample / heads : static_cast<int>(i64{sample} * rows / kMost);
  }
  [[nodiscard]] FOVEAL_PORTABLE int head(int sample) const { return sample % heads; }
};

/// Added to C's diagonal. It keeps errors small along the directions that the samples missed.
FOVEAL_PORTABLE float feedback_damping(float trace, int channels) {
  return 0.1F * trace / static_cast<float>(channels);
}

/// Where the block after a channel's begins.
FOVEAL_PORTABLE int feedback_end(int place) { return round_up(place + 1, kFeedbackBlock); }

/// C becomes F D by elimination, with pivots from the last place down to the second block. Each step does
///
///   c[i][j] -= c[pivot][i] * c[pivot][j] / c[pivot][pivot]
///
/// for i < pivot, in these columns j. Those after the pivot make the blocks of D diagonal too.
FOVEAL_PORTABLE bool is_eliminated(int pivot, int j) { return j < feedback_end(pivot) && j != pivot; }

FOVEAL_PORTABLE float finite_or_zero(float x) { return x * 0 == 0 ? x : 0; }

/// F[i][j] after all steps, given 1 / c[j][j]. With no queries, or with one that is not finite, keys round to
/// nearest.
template <class Matrix>
FOVEAL_PORTABLE float feedback_at(const Matrix& c, int i, int j, float per_diagonal) {
  return i / kFeedbackBlock < j / kFeedbackBlock ? finite_or_zero(c[i][j] * per_diagonal) : 0;
}

/// Removing the mean can double a magnitude, and feedback needs room too. A float loses nothing by that.
FOVEAL_PORTABLE float key_scale(float largest_magnitude) {
  return 4 * fitting_scale(kE4M3, largest_magnitude);
}

/// An e4m3 has no infinity, and 448 in its place would be a plausible number.
FOVEAL_PORTABLE float finite_or_nan(float x) { return x * 0 + x; }

}  // namespace foveal::rules
