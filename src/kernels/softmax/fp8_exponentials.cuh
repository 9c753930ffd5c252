// Two ways to find the four bytes e4m3(2^x), for x = logit * unit + offset of at most 8.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveal {

FOVEAL_DEVICE u32 e4m3_powers(const float (&logits)[4], float unit, float offset) {
  const auto power = [&](int i) { return ptx::exp2(ptx::fused(logits[i], unit, offset)); };
  return ptx::pack_e4m3({power(0), power(1), power(2), power(3)});
}

/// Write x + 7 = e + f, with e whole and f in [0, 1). Then e is the exponent field of 2^x, and its fraction
/// field is 2^f - 1, which is nearly f + f (a f - b). The result is off by at most 6.43%, where rounding
/// alone gives 6.25%. Only below 2^-6 does it fall short, down to 0 at 2^-7. NaN stays NaN.
FOVEAL_DEVICE u32 e4m3_powers_by_bits(const float (&logits)[4], float unit, float offset) {
  // The bits of an fp16 under 2^-13 are a whole number of 2^-24, so they can hold e and seven bits of f.
  constexpr float kFixedPoint = 0x1p-17F;
  const auto fixed = [&](int i) {
    return ptx::fused(logits[i], unit * kFixedPoint, (offset + 7) * kFixedPoint);
  };
  const auto pair = [&](int i) {
    constexpr u32 kA = 0x79007900;          // 0.3125 / kFixedPoint
    constexpr u32 kMinusB = 0xb520b520;     // -0.3203
    constexpr u32 kSixteenth = 0x2c002c00;  // rounds to three bits of fraction
    const u32 x = ptx::pack_if_positive(fixed(i), fixed(i + 1));
    const u32 f = x & 0x007f007f;
    return ptx::fused_pairs(ptx::fused_pairs(f, ptx::fused_pairs(f, kA, kMinusB), x), kSixteenth, 0);
  };
  return ptx::pick_bytes(pair(0), pair(2), 0x6420);
}

}  // namespace foveal
