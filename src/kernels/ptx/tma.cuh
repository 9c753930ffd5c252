// The Tensor Memory Accelerator (TMA). One thread issues a copy; it then runs by itself.
#pragma once

#include "kernels/ptx/barrier.cuh"

namespace foveal::ptx {

/// Copies the box at coordinates (c0, c1, c2, c3) to shared memory, with zeros for what is out of bounds.
FOVEAL_DEVICE void load_box(u32 destination, const void* map, Mbarrier& barrier, int c0, int c1, int c2,
                            int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(map), "r"(barrier.address()), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

/// Only brings that box into L2.
FOVEAL_DEVICE void prefetch_box(const void* map, int c0, int c1, int c2, int c3) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(c0),
               "r"(c1), "r"(c2), "r"(c3));
}

/// The reverse of load_box. What is out of bounds is not written.
FOVEAL_DEVICE void store_box(const void* map, u32 source, int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(map),
      "r"(source), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

/// Addresses and size are multiples of 16 bytes, here and in add_floats.
FOVEAL_DEVICE void load_bytes(u32 destination, const void* source, u32 bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

/// The same for bytes that nobody reads again, which are then the first to leave L2.
FOVEAL_DEVICE void load_bytes_once(u32 destination, const void* source, u32 bytes, Mbarrier& barrier) {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

/// Only brings those bytes into L2.
FOVEAL_DEVICE void prefetch_bytes(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

/// Atomically adds floats in shared memory to floats in global memory.
FOVEAL_DEVICE void add_floats(void* destination, u32 source, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
      "r"(source), "r"(bytes)
      : "memory");
}

FOVEAL_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until this thread's committed stores have read their sources.
FOVEAL_DEVICE void wait_store_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Waits until they have finished.
FOVEAL_DEVICE void wait_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace foveal::ptx
