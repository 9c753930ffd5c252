// The arithmetic of scores on a GPU.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveal {

/// What rules::Score computes with on a GPU.
template <class Element>
struct ScoreMath {
  FOVEAL_DEVICE static float product(float a, float b) { return ptx::rounded_product(a, b); }
  FOVEAL_DEVICE static float fused(float a, float b, float c) { return ptx::fused(a, b, c); }
  FOVEAL_DEVICE static float abs(float x) { return ptx::abs(x); }
  FOVEAL_DEVICE static float sqrt(float x) { return ptx::sqrt(x); }

  /// The tanh instruction has only 11 bits, and a softcap multiplies its error.
  FOVEAL_DEVICE static float tanh(float x) {
    const float large = fused(-2, ptx::reciprocal(ptx::rounded_sum(ptx::exp2(product(x, 2 * kLog2E)), 1)), 1);
    // That cancels near 0, where the series takes over. fp32 inputs need it to reach further.
    if constexpr (kSame<Element, float>) {
      return abs(x) < 0.5F ? long_series(x) : large;
    } else {
      const float small = fused(product(x, x), product(x, -1.0F / 3), x);
      return abs(x) < 0.0625F ? small : large;
    }
  }

 private:
  FOVEAL_DEVICE static float long_series(float x) {
    constexpr float kHighestFirst[] = {
        -929569.0 / 638512875, 21844.0 / 6081075, -1382.0 / 155925, 62.0 / 2835,
        -17.0 / 315,           2.0 / 15,          -1.0 / 3};
    const float square = product(x, x);
    float sum = 0;
    FOVEAL_UNROLL
    for (const float coefficient : kHighestFirst) sum = fused(sum, square, coefficient);
    return fused(product(x, square), sum, x);
  }
};

}  // namespace foveal
