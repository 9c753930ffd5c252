// Moves four 8x8 matrices of 16-bit elements between shared memory and a warp's registers. Lane l supplies
// the address of row l % 8 of matrix l / 8, and holds elements 2 * (l % 4) and the next of row l / 4 of each.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal::ptx {

FOVEAL_DEVICE void load_matrices(u32 (&pairs)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

FOVEAL_DEVICE void load_transposed_matrices(u32 (&pairs)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

FOVEAL_DEVICE void store_matrices(u32 row_address, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// A plain store of 16 bytes to shared memory.
FOVEAL_DEVICE void store_floats(u32 address, const float* four) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(four[0]), "f"(four[1]),
               "f"(four[2]), "f"(four[3])
               : "memory");
}

}  // namespace foveal::ptx
