// The softmax for any CPU.
#include "cpu/ops/softmax.h"
#include "cpu/simd/softmax.h"

const foveal::cpu::SoftmaxKernel foveal::cpu::kBaselineSoftmax = baseline::softmax_rows;
