// The code in this folder is compiled once for each instruction set, into a namespace of that name.
//
// The instruction set is switched on around our own definitions, never by a compiler flag. A flag would also
// apply to the inline functions of shared headers, and the linker may keep that copy for baseline callers.
// So no #include may stand between FOVEAL_SIMD_BEGIN and FOVEAL_SIMD_END, and vectors must not be passed
// by value to code outside them.
#pragma once

// The file being compiled defines these. The defaults are the 128-bit vectors that every CPU has.
#ifndef FOVEAL_SIMD_NAME
#define FOVEAL_SIMD_NAME baseline
#define FOVEAL_SIMD_LANES 4
#ifdef __aarch64__
#include <arm_neon.h>
#define FOVEAL_SIMD_REGISTERS 32
#define FOVEAL_SIMD_FMA(a, b, c) vfmaq_f32(c, a, b)
#else
#define FOVEAL_SIMD_REGISTERS 16
#define FOVEAL_SIMD_FMA(a, b, c) ((a) * (b) + (c))
#endif
#endif

#define FOVEAL_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define FOVEAL_PRAGMA(...) FOVEAL_PRAGMA_TEXT(__VA_ARGS__)

#ifndef FOVEAL_SIMD_FEATURES
#define FOVEAL_SIMD_BEGIN
#define FOVEAL_SIMD_END
#elif defined(__clang__)
#define FOVEAL_SIMD_BEGIN \
  FOVEAL_PRAGMA(clang attribute push(__attribute__((target(FOVEAL_SIMD_FEATURES))), apply_to = function))
#define FOVEAL_SIMD_END FOVEAL_PRAGMA(clang attribute pop)
#else
#define FOVEAL_SIMD_BEGIN FOVEAL_PRAGMA(GCC push_options) FOVEAL_PRAGMA(GCC target(FOVEAL_SIMD_FEATURES))
#define FOVEAL_SIMD_END FOVEAL_PRAGMA(GCC pop_options)
#endif
