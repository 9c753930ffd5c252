// One register of floats. The build forbids implicit fusing of a multiplication with an addition, so each
// expression rounds as it is written, and the same way in both passes.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>

#include "cpu/simd/target.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

inline constexpr int kLanes = FOVEAL_SIMD_LANES;
inline constexpr int kRegisters = FOVEAL_SIMD_REGISTERS;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using VectorBits = std::uint32_t __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

inline Vector broadcast(float value) { return value - Vector{}; }

/// a * b + c, rounded once if the instruction set can.
inline Vector multiply_add(Vector a, Vector b, Vector c) { return FOVEAL_SIMD_FMA(a, b, c); }

/// Returns `b` if either is NaN.
inline Vector max(Vector a, Vector b) { return a > b ? a : b; }

/// The vector of function(0), function(1), ..., for scalar code that the compiler is to vectorise.
template <class Function>
[[gnu::always_inline]] inline Vector by_lane(Function function) {
  alignas(sizeof(Vector)) std::array<float, kLanes> lanes;
#pragma omp simd simdlen(kLanes)
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = function(lane);
  return load(lanes.data());
}

/// e^x for x up to 88, to about 1 ulp. Exactly 1 at 0, 0 where it would be subnormal, and NaN for NaN.
inline Vector exp(Vector x) {
  constexpr float kLog2E = 1.442695F;
  // ln 2 in two parts. The first is so short that its product with n is exact.
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr float kLn2Low = 3.1946183e-5F;
  // Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLowest = -87.33654F;

  // x = n ln 2 + r
  const Vector rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Vector n = rounded - kRounder;
  const Vector r = multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x));

  // A minimax fit of e^r for |r| <= ln 2 / 2, with a relative error of 3.2e-9.
  Vector series = broadcast(0.0013818939F);
  for (const float coefficient : {0.008368704F, 0.04166829F, 0.16666521F, 0.49999994F, 1.F, 1.F}) {
    series = multiply_add(series, r, broadcast(coefficient));
  }
  const Vector result = series * reinterpret_cast<Vector>(reinterpret_cast<VectorBits>(rounded) << 23);
  return x < kLowest ? Vector{} : result;
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
