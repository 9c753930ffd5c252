// Barriers and fences.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

/// A barrier in shared memory. A phase ends when all its arrivals, and all the bytes they announced, are in.
class Mbarrier {
 public:
  FOVEAL_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  FOVEAL_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  FOVEAL_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  /// Arrives once this thread's cp.async copies so far have landed.
  FOVEAL_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 counts as ended.
  FOVEAL_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred ended;\n"
        "  retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @!ended bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  /// The same without waiting.
  [[nodiscard]] FOVEAL_DEVICE bool has_ended(u32 parity) const {
    u32 ended = 0;
    asm volatile(
        "{ .reg .pred ended; mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, ended; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  [[nodiscard]] FOVEAL_DEVICE u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

/// Makes newly initialised barriers visible to TMA.
FOVEAL_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Orders this thread's ordinary shared-memory accesses before later ones by TMA or tensor cores.
FOVEAL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// The same for global memory.
FOVEAL_DEVICE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Named barriers. Number 0 belongs to __syncthreads.
FOVEAL_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

FOVEAL_DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace foveal::ptx
