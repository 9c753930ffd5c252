// The softmax for AVX2.
#ifdef __x86_64__
#include "cpu/ops/softmax.h"
#include "cpu/simd/isa/avx2.h"
#include "cpu/simd/softmax.h"

const foveal::cpu::SoftmaxKernel foveal::cpu::kAvx2Softmax = avx2::softmax_rows;
#endif
