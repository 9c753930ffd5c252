// Global memory that a kernel passes through once. The loads are volatile so that they stay where they are
// written, all in flight before the first is used.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveal::ptx {

/// Reads 1, 2 or 4 bytes that the kernel does not write, and extends them with zeros.
template <int kBytes>
FOVEAL_DEVICE u32 read_word(const void* from) {
  u32 word = 0;
  if constexpr (kBytes == 1) {
    asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(word) : "l"(from));
  } else if constexpr (kBytes == 2) {
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(word) : "l"(from));
  } else {
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
  }
  return word;
}

FOVEAL_DEVICE void read_two_words(const void* from, u32* words) {
  asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

FOVEAL_DEVICE void read_four_words(const void* from, u32* words) {
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

inline constexpr int kPrefetchedBytes = 64;

/// Starts bringing that many bytes into L2.
FOVEAL_DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

/// Writes the low 2 or 4 bytes of a word.
template <int kBytes>
FOVEAL_DEVICE void write_word(void* to, u32 word) {
  if constexpr (kBytes == 2) {
    asm volatile("st.global.u16 [%0], %1;" ::"l"(to), "r"(word) : "memory");
  } else {
    asm volatile("st.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
  }
}

/// Left to itself, the compiler may split such a store into four.
FOVEAL_DEVICE void write_four_words(void* to, const u32* words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3])
               : "memory");
}

/// 16 bytes of a thread's own variable, which the compiler must then leave in local memory.
FOVEAL_DEVICE FourWords read_local(const FourWords* array, int index) {
  FourWords words;
  asm volatile("ld.local.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.values[0]), "=r"(words.values[1]), "=r"(words.values[2]), "=r"(words.values[3])
               : "l"(__cvta_generic_to_local(array) + index * sizeof(words))
               : "memory");
  return words;
}

FOVEAL_DEVICE void write_local(FourWords* array, int index, const FourWords& words) {
  asm volatile(
      "st.local.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_local(array) + index * sizeof(words)),
      "r"(words.values[0]), "r"(words.values[1]), "r"(words.values[2]), "r"(words.values[3])
      : "memory");
}

/// No instruction. It keeps the compiler from working out the address again before every load.
template <class T>
FOVEAL_DEVICE void keep_in_register(T*& address) {
  asm("" : "+l"(address));
}

/// Bits [shift, shift + 32) of high:low, for a shift below 32.
FOVEAL_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) {
  asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(shift));
  return low;
}

}  // namespace foveal::ptx
