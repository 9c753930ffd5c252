// The softmax for any CPU.
#include "cpu/simd/softmax.h"
#include "cpu/softmax.h"

const foveal::cpu::SoftmaxKernel foveal::cpu::kBaselineSoftmax = baseline::softmax_rows;
