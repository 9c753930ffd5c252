// Comes first in a file whose kernels are for AVX2.
#pragma once

#include <immintrin.h>

#define FOVEAL_SIMD_NAME avx2
#define FOVEAL_SIMD_FEATURES "avx2,fma,f16c"
#define FOVEAL_SIMD_LANES 8
#define FOVEAL_SIMD_REGISTERS 16
#define FOVEAL_SIMD_FMA _mm256_fmadd_ps
#define FOVEAL_SIMD_WIDEN_HALVES(bits) _mm256_cvtph_ps(reinterpret_cast<__m128i>(bits))
