// Comes first in a file whose kernels are for AVX-512.
#pragma once

#include <immintrin.h>

#define FOVEAL_SIMD_NAME avx512
#define FOVEAL_SIMD_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,fma"
#define FOVEAL_SIMD_LANES 16
#define FOVEAL_SIMD_REGISTERS 32
#define FOVEAL_SIMD_FMA _mm512_fmadd_ps
// GCC 12 warns of an uninitialised vector in the form without a mask.
#define FOVEAL_SIMD_WIDEN_HALVES(bits) _mm512_maskz_cvtph_ps(0xFFFF, reinterpret_cast<__m256i>(bits))
