// What rounding to 16 bits takes off an output, in one byte.
//
// The backward subtracts delta = dO . O from each dP = dO . V. In a peaked row, or if V has a mean, the two
// nearly cancel, and the rounding of O would be all that is left. With its residual, O has 8 more bits.
#pragma once

#include "rules/dropout.h"

namespace foveal::rules {

/// A row of residuals is padded to a multiple of this many, and starts on such a multiple.
inline constexpr int kResidualAlignment = 8;

/// For a format that keeps kFractionBits of a float's 23. Numbers are given as a float's bits, which count
/// its magnitude in steps, so a residual is the distance in 256ths of the format's spacing.
template <int kFractionBits>
struct Residual {
  static constexpr int kShift = 23 - kFractionBits - 8;

  /// From -128 to 127.
  FOVEAL_PORTABLE static constexpr int of(u32 exact, u32 rounded) {
    return unshifted(exact, rounded) >> kShift;
  }

  FOVEAL_PORTABLE static constexpr int unshifted(u32 exact, u32 rounded) {
    const int distance = lesser(static_cast<int>(exact - rounded + (1U << kShift) / 2), (128 << kShift) - 1);
    // Only fp16 has numbers below its normal range, where rounding takes more.
    return kFractionBits == 7 ? distance : greater(distance, -(128 << kShift));
  }

  FOVEAL_PORTABLE static constexpr u32 restore(u32 rounded, int residual) {
    return rounded + (static_cast<u32>(residual) << kShift);
  }

  /// O / gain, for delta = gain * dO . (O / gain). With dropout, a row that sees one key has O = gain * V,
  /// which has too many bits to be restored exactly. Its gradients must still cancel. So where O / gain is
  /// within a residual's error of a 16-bit number, that number is taken for V.
  FOVEAL_PORTABLE static constexpr float without_gain(float restored, const DropoutTerms& dropout) {
    constexpr u32 kSpacing = 256U << kShift;
    // The error is at most one step of O's residual, which is up to two of these.
    constexpr u32 kError = (5U << kShift) / 2;
    const float bare = restored * dropout.keep_rate();
    const u32 above = __builtin_bit_cast(u32, bare) + kError;
    const bool is_nan = bare != bare;
    return above % kSpacing < 2 * kError && !is_nan ? __builtin_bit_cast(float, above & -kSpacing) : bare;
  }
};

using BFloat16Residual = Residual<7>;
using Float16Residual = Residual<10>;

}  // namespace foveal::rules
