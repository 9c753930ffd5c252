// One register of floats. The build forbids implicit fusing of a multiplication with an addition, so each
// expression rounds as it is written, and the same way in both passes.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <utility>

#include "cpu/simd/tiles/target.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

inline constexpr int kLanes = FOVEAL_SIMD_LANES;
inline constexpr int kRegisters = FOVEAL_SIMD_REGISTERS;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using VectorBits = std::uint32_t __attribute__((vector_size(kLanes * sizeof(float))));
using Integers = std::int32_t __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline VectorBits load_bits(const std::uint32_t* from) {
  VectorBits bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

inline Vector broadcast(float value) { return value - Vector{}; }

/// a * b + c, rounded once if the instruction set can.
inline Vector multiply_add(Vector a, Vector b, Vector c) { return FOVEAL_SIMD_FMA(a, b, c); }

/// Returns `b` if either is NaN.
inline Vector max(Vector a, Vector b) { return a > b ? a : b; }

/// The vector whose lane i is lane kSource(i) of `a` and `b` laid end to end.
template <auto kSource, int... kLane>
Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, kSource(kLane)...);
}

template <auto kSource>
Vector shuffle(Vector a, Vector b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
constexpr int opposite_lane(int lane) {
  return lane ^ kDistance;
}

/// Combines all lanes, in pairs that are half as far apart in each round.
template <Vector (*kCombine)(Vector, Vector), int kDistance = kLanes / 2>
float reduce(Vector x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return reduce<kCombine, kDistance / 2>(kCombine(x, shuffle<opposite_lane<kDistance>>(x, x)));
  }
}

inline Vector plus(Vector a, Vector b) { return a + b; }

inline float sum_of_lanes(Vector x) { return reduce<plus>(x); }
inline float largest_lane(Vector x) { return reduce<max>(x); }

/// first, first + 1, ...
inline Integers counting_from(int first) {
  Integers steps{};
  for (int lane = 0; lane < kLanes; ++lane) steps[lane] = lane;
  return first + steps;
}

inline constexpr std::uint32_t kSignBit = 1U << 31;

inline Vector abs(Vector x) { return reinterpret_cast<Vector>(reinterpret_cast<VectorBits>(x) & ~kSignBit); }

inline Vector sqrt(Vector x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

/// e^x = power * (1 + rest * series), for x from -87 to 88.
struct Exponential {
  [[gnu::always_inline]] explicit Exponential(Vector x) {
    // ln 2 in two parts. The first is so short that its product with n is exact.
    constexpr float kLn2High = 0x1.62ep-1F;
    constexpr float kLn2Low = 3.1946183e-5F;
    // Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the lowest bits.
    constexpr float kRounder = 0x1.8p23F + 127;

    // x = n ln 2 + rest
    const Vector rounded = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
    const Vector n = rounded - kRounder;
    power = reinterpret_cast<Vector>(reinterpret_cast<VectorBits>(rounded) << 23);
    rest = multiply_add(n, broadcast(-kLn2Low), multiply_add(n, broadcast(-kLn2High), x));

    // From a minimax fit of e^rest for |rest| <= ln 2 / 2, with a relative error of 3.2e-9.
    series = broadcast(0.0013818939F);
    for (const float coefficient : {0.008368704F, 0.04166829F, 0.16666521F, 0.49999994F, 1.F}) {
      series = multiply_add(series, rest, broadcast(coefficient));
    }
  }

  Vector power;
  Vector rest;
  Vector series;
};

/// e^x for x up to 88, to about 1 ulp. Exactly 1 at 0, 0 where it would be subnormal, and NaN for NaN.
inline Vector exp(Vector x) {
  constexpr float kLowest = -87.33654F;
  const Exponential e(x);
  return x < kLowest ? Vector{} : multiply_add(e.series, e.rest, broadcast(1)) * e.power;
}

/// To 3 ulp. It is -t / (t + 2) for t = e^(-2|x|) - 1, and that 1 cancels exactly near 0.
inline Vector tanh(Vector x) {
  constexpr float kSaturated = -40;
  const Exponential e(max(broadcast(kSaturated), abs(x) * -2));
  const Vector negated = multiply_add(-e.power, e.rest * e.series, 1 - e.power);
  const VectorBits sign = reinterpret_cast<VectorBits>(x) & kSignBit;
  return reinterpret_cast<Vector>(reinterpret_cast<VectorBits>(negated / (2 - negated)) | sign);
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
