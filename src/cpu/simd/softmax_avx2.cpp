// The softmax for AVX2.
#ifdef __x86_64__
#include "cpu/simd/avx2.h"
#include "cpu/simd/softmax.h"
#include "cpu/softmax.h"

const foveal::cpu::SoftmaxKernel foveal::cpu::kAvx2Softmax = avx2::softmax_rows;
#endif
