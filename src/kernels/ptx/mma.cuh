// The warp matrix product: C[16 x 8] += A[16 x 16] B[16 x 8], all in registers.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveal::ptx {

/// Of B's column l / 4, lane l holds rows 2 * (l % 4) and the next in `b_upper`, and those 8 further on in
/// `b_lower`.
template <class Element>
FOVEAL_DEVICE void mma(float* c, const u32 (&a)[4], u32 b_upper, u32 b_lower) {
  // clang-format off
#define FOVEAL_MMA(type)                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower))
  // clang-format on
  if constexpr (kSame<Element, bf16>) {
    FOVEAL_MMA("bf16");
  } else {
    FOVEAL_MMA("f16");
  }
#undef FOVEAL_MMA
}

/// The same at a depth of 8, for floats of which it uses the upper 19 bits. Of B's column l / 4, lane l holds
/// rows l % 4 and 4 further on. A goes likewise, with a thread's lower row in its odd words.
FOVEAL_DEVICE void mma_tf32(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

FOVEAL_DEVICE u32 round_to_tf32(float x) {
  u32 bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

}  // namespace foveal::ptx
