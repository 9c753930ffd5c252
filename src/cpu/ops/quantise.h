// quantise on the CPU.
#pragma once

#include "core/ops/quantise.h"

namespace foveal::cpu {

void quantise(const core::QuantiseProblem& problem, const Resources& resources);

}  // namespace foveal::cpu
