// Where a thread is, and what the threads of a warp can tell each other.
#pragma once

#include "rules/portable.h"

#define FOVEAL_DEVICE __device__ __forceinline__
#define FOVEAL_UNROLL _Pragma("unroll")
#define FOVEAL_NO_UNROLL _Pragma("unroll 1")

namespace foveal::ptx {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;

FOVEAL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FOVEAL_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
FOVEAL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FOVEAL_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
FOVEAL_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

FOVEAL_DEVICE int value_of_lane(int value, int source) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(source));
  return value;
}

FOVEAL_DEVICE i64 value_of_lane(i64 value, int source) {
  const auto low = static_cast<u32>(value_of_lane(static_cast<int>(value), source));
  return i64{value_of_lane(static_cast<int>(value >> 32), source)} << 32 | low;
}

template <class T>
FOVEAL_DEVICE T* value_of_lane(T* pointer, int source) {
  return reinterpret_cast<T*>(
      value_of_lane(reinterpret_cast<i64>(pointer), source));  // NOLINT(performance-no-int-to-ptr)
}

/// The value in this lane's place in another quad. The instruction itself keeps the two low bits of the
/// lane's index, so a constant `quad` needs no register.
FOVEAL_DEVICE u32 value_of_quad(u32 value, int quad) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x031f, -1;" : "+r"(value) : "r"(4 * quad));
  return value;
}

/// The shuffle shows the compiler that the whole warp agrees, so what follows from the index (matrix
/// descriptors above all) can live in uniform registers.
FOVEAL_DEVICE int warp_index() { return value_of_lane(static_cast<int>(threadIdx.x / kWarpSize), 0); }

/// The value held by the lane whose index differs from this one's in `lane_bits`.
FOVEAL_DEVICE u32 exchange(u32 value, int lane_bits) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane_bits));
  return value;
}

FOVEAL_DEVICE float exchange(float value, int lane_bits) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(lane_bits));
  return value;
}

FOVEAL_DEVICE bool any_lane(bool condition) { return __any_sync(~0U, static_cast<int>(condition)) != 0; }

/// Bit l is lane l's condition.
FOVEAL_DEVICE u32 lanes_where(bool condition) { return __ballot_sync(~0U, static_cast<int>(condition)); }

FOVEAL_DEVICE int sum_in_warp(int value) {
  asm volatile("redux.sync.add.s32 %0, %0, -1;" : "+r"(value));
  return value;
}

FOVEAL_DEVICE u32 or_in_warp(u32 bits) {
  asm volatile("redux.sync.or.b32 %0, %0, -1;" : "+r"(bits));
  return bits;
}

FOVEAL_DEVICE int max_in_warp(int value) {
  asm volatile("redux.sync.max.s32 %0, %0, -1;" : "+r"(value));
  return value;
}

FOVEAL_DEVICE void sync_warp() { asm volatile("bar.warp.sync -1;" ::: "memory"); }

/// True in one lane of a converged warp, always the same one.
FOVEAL_DEVICE bool elect_one() {
  u32 elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// A warpgroup hands registers back to the block's pool, or waits to take more from it.
template <int kRegisters>
FOVEAL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
FOVEAL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Lets the next kernel begin its set-up.
FOVEAL_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the previous kernel's writes are all visible.
FOVEAL_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A kernel calls this before it touches global memory. Only the caller's inputs may be read earlier, since a
/// call's first kernel never starts early.
FOVEAL_DEVICE void follow_previous_kernel() {
  release_next_kernel();
  await_previous_kernel();
}

/// Emits nothing, but keeps the compiler from moving a register's reads or writes across this point.
FOVEAL_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
FOVEAL_DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

FOVEAL_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

}  // namespace foveal::ptx
