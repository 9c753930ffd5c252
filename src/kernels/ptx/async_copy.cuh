// Copies from global to shared memory that bypass the registers. Each thread issues its own.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

/// Copies 16 aligned bytes. A source that is not `present` is never read, and gives zeros.
template <int kHint = 0>
FOVEAL_DEVICE void copy_piece(u32 destination, const void* source, bool present) {
  const int bytes = present ? 16 : 0;
  if constexpr (kHint == 0) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
                 : "memory");
  } else if constexpr (kHint == 1) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(bytes)
                 : "memory");
  } else {
    u64 policy = 0;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(destination),
        "l"(source), "r"(bytes), "l"(policy)
        : "memory");
  }
}

/// Closes a group of copies.
FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest kPending groups.
template <int kPending>
FOVEAL_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace foveal::ptx
