// Element types, conversions and fast elementary functions.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal {

/// Narrow floats are only ever stored or converted, so they need no arithmetic.
struct f16 {
  unsigned short bits;
};

struct bf16 {
  unsigned short bits;
};

struct e4m3 {
  unsigned char bits;
};

struct e5m2 {
  unsigned char bits;
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class Element>
concept Fp8 = kSame<Element, e4m3> || kSame<Element, e5m2>;

/// Values that move in as few loads or stores as can be.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];
};

using FourWords = Vector<u32, 4>;

}  // namespace foveal

namespace foveal::ptx {

FOVEAL_DEVICE float as_float(u32 bits) { return __int_as_float(static_cast<int>(bits)); }
FOVEAL_DEVICE u32 as_bits(float x) { return static_cast<u32>(__float_as_int(x)); }

FOVEAL_DEVICE float infinity() { return as_float(0x7f800000); }

FOVEAL_DEVICE float not_a_number() { return as_float(0x7fffffff); }

FOVEAL_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Subnormal numbers count too.
FOVEAL_DEVICE float reciprocal_of_any(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FOVEAL_DEVICE float abs(float x) {
  asm("abs.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Ignores a NaN.
FOVEAL_DEVICE float max(float a, float b) {
  asm("max.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FOVEAL_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FOVEAL_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FOVEAL_DEVICE bool is_nan(float x) { return x != x; }  // NOLINT(misc-redundant-expression)

/// In one instruction, since negative floats are the largest unsigned integers. NaN also becomes infinity.
FOVEAL_DEVICE float infinity_if_negative(float x) {
  return as_float(lesser(as_bits(x), as_bits(infinity())));
}

/// The greatest of three floats, if that is not negative, and otherwise some negative one. Compared as
/// integers, they take one instruction on Hopper.
FOVEAL_DEVICE float max_if_positive(float a, float b, float c) {
  asm("{ .reg .s32 t; max.s32 t, %1, %2; max.s32 %0, %0, t; }"
      : "+r"(reinterpret_cast<int&>(a))
      : "r"(as_bits(b)), "r"(as_bits(c)));
  return a;
}

/// A product that is rounded, never fused into a following addition.
FOVEAL_DEVICE float rounded_product(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// A sum that is never fused with a product before it.
FOVEAL_DEVICE float rounded_sum(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// a * b + c with one rounding.
FOVEAL_DEVICE float fused(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

/// Adds atomically, without waiting for the old value.
FOVEAL_DEVICE void add_to_global(float* place, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(place), "f"(value) : "memory");
}

FOVEAL_DEVICE void add_to_global(double* place, double value) {
  asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"(place), "d"(value) : "memory");
}

FOVEAL_DEVICE void add_to_global(i64* place, i64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(place), "l"(value) : "memory");
}

/// The same for 16 aligned bytes, from Hopper on.
FOVEAL_DEVICE void add_four_to_global(float* place, const float* four) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place), "f"(four[0]),
               "f"(four[1]), "f"(four[2]), "f"(four[3])
               : "memory");
}

/// Stays an XOR even where the bits of the two never meet.
FOVEAL_DEVICE u32 opaque_xor(u32 a, u32 b) {
  asm("xor.b32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

/// Each nibble of `choice` picks one byte of the result: 0 to 3 from `low`, 4 to 7 from `high`.
FOVEAL_DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

/// A nibble of 8 or more picks the sign of its byte.
FOVEAL_DEVICE int signed_byte(u32 word, int index) {
  return static_cast<int>(pick_bytes(word, 0, 0x8880 + 0x1111 * index));
}

/// For two 16-bit floats in each word, of which `so_far`'s have no sign. NaN is the largest.
FOVEAL_DEVICE u32 larger_magnitudes(u32 so_far, u32 pair) { return __vmaxu2(so_far, pair & 0x7fff7fff); }

FOVEAL_DEVICE int count_bits(u32 bits) {
  int count = 0;
  asm("popc.b32 %0, %1;" : "=r"(count) : "r"(bits));
  return count;
}

/// The place of the highest bit that is set, or -1.
FOVEAL_DEVICE int highest_bit(u64 bits) {
  int place = 0;
  asm("bfind.u64 %0, %1;" : "=r"(place) : "l"(bits));
  return place;
}

FOVEAL_DEVICE int lowest_bit(u64 bits) { return highest_bit(bits & -bits); }
FOVEAL_DEVICE int count_wide_bits(u64 bits) { return __popcll(bits); }

/// The lowest of the lanes in a ballot, or 32 if it is empty.
FOVEAL_DEVICE int first_lane(u32 lanes) { return count_bits(~lanes & (lanes - 1)); }

/// A word whose lowest `count` bits are set; `count` may be 32.
FOVEAL_DEVICE u32 low_bits(int count) {
  u32 bits = 0;
  asm("bmsk.clamp.b32 %0, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}

/// In one instruction, where the compiler would take a select and an OR.
FOVEAL_DEVICE void set_bits_if(bool condition, u32& word, u32 bits) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p or.b32 %0, %0, %1; }"
      : "+r"(word)
      : "r"(bits), "r"(condition ? 1 : 0));
}

/// bits << count, which is 0 if `count` is 64.
FOVEAL_DEVICE u64 shifted_up(u64 bits, int count) {
  asm("shl.b64 %0, %0, %1;" : "+l"(bits) : "r"(count));
  return bits;
}

/// Rounds two floats to 16 bits each; `low` comes first in memory.
template <class Element>
FOVEAL_DEVICE u32 pack(float low, float high) {
  u32 pair = 0;
  if constexpr (kSame<Element, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// The same for fp16, with 0 in place of a negative number. NaN stays NaN.
FOVEAL_DEVICE u32 pack_if_positive(float low, float high) {
  u32 pair = 0;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

/// a * b + c, for pairs of fp16.
FOVEAL_DEVICE u32 fused_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

/// Rounds four floats to e4m3, from Ada on. NaN stays NaN.
FOVEAL_DEVICE u32 pack_e4m3(const float (&four)[4]) {
  u32 bytes = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return bytes;
}

FOVEAL_DEVICE float widen(float x) { return x; }
FOVEAL_DEVICE float widen(bf16 x) { return as_float(u32{x.bits} << 16); }

FOVEAL_DEVICE float widen(f16 x) {
  float wide = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

/// Element 0 or 1 of a pair that `pack` made.
template <class Element>
FOVEAL_DEVICE float unpack(u32 pair, int index) {
  if constexpr (kSame<Element, bf16>) {
    return as_float(index == 0 ? pair << 16 : pair & 0xffff0000);
  } else {
    return widen(f16{static_cast<unsigned short>(pair >> (16 * index))});
  }
}

/// One of the 16-bit or 32-bit elements that some words hold.
template <class Element, int kWords>
FOVEAL_DEVICE float element_of(const Vector<u32, kWords>& words, int index) {
  if constexpr (kSame<Element, float>) {
    return as_float(words.values[index]);
  } else {
    return unpack<Element>(words.values[index / 2], index % 2);
  }
}

/// Pair 0 or 1 of four bytes, each as the high byte of 16 bits.
FOVEAL_DEVICE u32 as_high_bytes(u32 bytes, int index) {
  return pick_bytes(bytes, 0, index == 0 ? 0x1404 : 0x3424);
}

/// For GPUs with no conversion. An e4m3's fields in an fp16's places give 1/256 of its value, subnormal or
/// not.
FOVEAL_DEVICE u32 widen_pair_by_bits(u32 bytes, int index) {
  constexpr u32 kTwice256 = 0x5c005c00;
  const u32 high_bytes = as_high_bytes(bytes, index);
  const u32 fields = high_bytes >> 1 & 0x3f803f80;
  // Only NaN has all its fields set, and then the carry completes the exponent.
  u32 pair = (high_bytes & 0x80008000) | fields | ((fields + 0x00800080) & 0x40004000);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kTwice256));
  return pair;
}

FOVEAL_DEVICE u32 widen_e4m3_pair(u32 bytes, int index) {
#if __CUDA_ARCH__ >= 890
  u32 pair = 0;
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[index]));
  return pair;
#else
  return widen_pair_by_bits(bytes, index);
#endif
}

/// Pair 0 or 1 of four fp8 numbers, in 16 bits each. That is exact. An e5m2 is the high byte of an fp16.
template <class Element, Fp8 Narrow>
FOVEAL_DEVICE u32 widen_pair(u32 bytes, int index) {
  const u32 pair = kSame<Narrow, e5m2> ? as_high_bytes(bytes, index) : widen_e4m3_pair(bytes, index);
  return kSame<Element, f16> ? pair : pack<Element>(unpack<f16>(pair, 0), unpack<f16>(pair, 1));
}

FOVEAL_DEVICE float widen(e4m3 x) { return unpack<f16>(widen_e4m3_pair(x.bits, 0), 0); }

template <class Element>
FOVEAL_DEVICE Element narrow(float x) {
  if constexpr (kSame<Element, float>) {
    return x;
  } else {
    return {static_cast<unsigned short>(pack<Element>(x, 0))};
  }
}

}  // namespace foveal::ptx
