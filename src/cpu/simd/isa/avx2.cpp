// The kernels for AVX2.
#ifdef __x86_64__
#include "cpu/simd/isa/avx2.h"
#include "cpu/simd/isa/entry_points.h"

const foveal::cpu::Kernels foveal::cpu::kAvx2Kernels = avx2::entry_points("avx2");
#endif
