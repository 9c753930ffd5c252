// The stand-alone softmax on the CPU.
#pragma once

#include "core/ops/softmax.h"

namespace foveal::cpu {

void softmax(const core::SoftmaxProblem& problem, const Resources& resources);

/// Computes rows [begin, end). There is one for each instruction set.
using SoftmaxKernel = void (*)(const core::SoftmaxProblem& problem, i64 begin, i64 end);

extern const SoftmaxKernel kBaselineSoftmax;
#ifdef __x86_64__
extern const SoftmaxKernel kAvx2Softmax;
extern const SoftmaxKernel kAvx512Softmax;
#endif

}  // namespace foveal::cpu
