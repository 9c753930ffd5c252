// Copies from global to shared memory that bypass the registers. Each thread issues its own.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

/// Copies 16 aligned bytes.
FOVEAL_DEVICE void copy_piece(u32 destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

/// A source that is not `present` is never read, and gives zeros.
FOVEAL_DEVICE void copy_piece_or_zeros(u32 destination, const void* source, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "  cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(destination),
      "l"(source), "r"(static_cast<u32>(present))
      : "memory");
}

/// The same for a source that is read once, which should be the first to leave L2.
FOVEAL_DEVICE void stream_piece_or_zeros(u32 destination, const void* source, bool present) {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
      "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(destination),
      "l"(source), "r"(static_cast<u32>(present)), "l"(policy)
      : "memory");
}

/// Closes a group of copies.
FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest kPending groups.
template <int kPending>
FOVEAL_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace foveal::ptx
