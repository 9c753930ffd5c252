// The kernels for AVX-512.
#ifdef __x86_64__
#include <immintrin.h>

#define FOVEAL_SIMD_NAME avx512
#define FOVEAL_SIMD_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,fma"
#define FOVEAL_SIMD_LANES 16
#define FOVEAL_SIMD_REGISTERS 32
#define FOVEAL_SIMD_FMA _mm512_fmadd_ps
#include "cpu/simd/entry_points.h"

const foveal::cpu::Kernels foveal::cpu::kAvx512Kernels = avx512::entry_points("avx512");
#endif
