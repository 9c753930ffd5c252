// The kernels for AVX-512.
#ifdef __x86_64__
#include "cpu/simd/isa/avx512.h"
#include "cpu/simd/isa/entry_points.h"

const foveal::cpu::Kernels foveal::cpu::kAvx512Kernels = avx512::entry_points("avx512");
#endif
