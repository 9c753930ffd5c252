// The arithmetic with which rules::Score works on whole vectors.
#pragma once

#include "cpu/simd/vector.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

/// A vector that may be handed to code built for another instruction set. A class with a copy constructor of
/// its own is always passed by address, so the two sides need not agree on registers.
struct alignas(sizeof(Vector)) Lanes {
  explicit Lanes(Vector value) : vector(value) {}
  Lanes(const Lanes& other) : vector(other.vector) {}
  Lanes& operator=(const Lanes&) = default;

  Vector vector;
};

inline Lanes operator*(const Lanes& a, const Lanes& b) { return Lanes(a.vector * b.vector); }
inline Lanes operator-(float a, const Lanes& b) { return Lanes(a - b.vector); }

struct ScoreMath {
  static Lanes product(const Lanes& a, float b) { return Lanes(a.vector * b); }
  static Lanes fused(const Lanes& a, float b, const Lanes& c) {
    return Lanes(multiply_add(a.vector, broadcast(b), c.vector));
  }
  static Lanes abs(const Lanes& x) { return Lanes(FOVEAL_SIMD_NAME::abs(x.vector)); }
  static Lanes sqrt(const Lanes& x) { return Lanes(FOVEAL_SIMD_NAME::sqrt(x.vector)); }
  static Lanes tanh(const Lanes& x) { return Lanes(FOVEAL_SIMD_NAME::tanh(x.vector)); }
};

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
