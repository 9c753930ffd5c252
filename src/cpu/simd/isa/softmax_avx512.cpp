// The softmax for AVX-512.
#ifdef __x86_64__
#include "cpu/ops/softmax.h"
#include "cpu/simd/isa/avx512.h"
#include "cpu/simd/softmax.h"

const foveal::cpu::SoftmaxKernel foveal::cpu::kAvx512Softmax = avx512::softmax_rows;
#endif
