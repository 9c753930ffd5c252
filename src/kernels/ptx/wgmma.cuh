// The warpgroup matrix product: C[64 x width] (+)= A[64 x depth] B[depth x width], running asynchronously.
// The depth is 16, or 32 in fp8.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/ptx/wgmma_operands.cuh"

namespace foveal::ptx {

/// B is always a descriptor of shared memory; A is one too, or four registers. An operand is "transposed"
/// when its summed axis runs down the stored rows, which one in fp8 cannot be.
template <int kWidth>
struct Wgmma;

// clang-format off
#define FOVEAL_WGMMA(width, depth, type, rest, ...)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k" #depth ".f32." type "." type       \
               " {" FOVEAL_NAMES_##width "}, " rest ";" : FOVEAL_OPERANDS_##width(c) : __VA_ARGS__)

#define FOVEAL_TYPED_WGMMA(width, rest, transposes, ...)            \
  if constexpr (kSame<Element, e4m3>) {                             \
    static_assert(!kTransposeB);                                    \
    FOVEAL_WGMMA(width, 32, "e4m3", rest, __VA_ARGS__);             \
  } else if constexpr (kSame<Element, bf16>) {                      \
    FOVEAL_WGMMA(width, 16, "bf16", rest transposes, __VA_ARGS__);  \
  } else {                                                          \
    FOVEAL_WGMMA(width, 16, "f16", rest transposes, __VA_ARGS__);   \
  }

#define FOVEAL_DEFINE_WGMMA(width, x0, x1, x2, x3, x4, x5, x6)                                           \
  template <>                                                                                            \
  struct Wgmma<width> {                                                                                  \
    template <class Element, bool kAccumulate, bool kTransposeA, bool kTransposeB>                       \
    FOVEAL_DEVICE static void from_shared(float (&c)[(width) / 2], u64 a, u64 b) {                       \
      FOVEAL_TYPED_WGMMA(width, x0 ", " x1 ", " x2 ", 1, 1", ", " x3 ", " x4,                            \
                         "l"(a), "l"(b), "n"(int{kAccumulate}), "n"(int{kTransposeA}),                   \
                         "n"(int{kTransposeB}))                                                          \
    }                                                                                                    \
    template <class Element, bool kAccumulate, bool kTransposeB>                                         \
    FOVEAL_DEVICE static void from_registers(float (&c)[(width) / 2], const u32 (&a)[4], u64 b) {        \
      FOVEAL_TYPED_WGMMA(width, "{" x0 ", " x1 ", " x2 ", " x3 "}, " x4 ", " x5 ", 1, 1", ", " x6,       \
                         "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}),      \
                         "n"(int{kTransposeB}))                                                          \
    }                                                                                                    \
  };

FOVEAL_FOR_EACH_WIDTH(FOVEAL_DEFINE_WGMMA)
// clang-format on

/// Orders earlier register writes before the products that follow.
FOVEAL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of products.
FOVEAL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the latest kPending groups.
template <int kPending>
FOVEAL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace foveal::ptx
