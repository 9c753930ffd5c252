// The kernels for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#define FOVEAL_SIMD_NAME avx2
#define FOVEAL_SIMD_FEATURES "avx2,fma"
#define FOVEAL_SIMD_LANES 8
#define FOVEAL_SIMD_REGISTERS 16
#define FOVEAL_SIMD_FMA _mm256_fmadd_ps
#include "cpu/simd/entry_points.h"

const foveal::cpu::Kernels foveal::cpu::kAvx2Kernels = avx2::entry_points("avx2");
#endif
