// merge on the CPU.
#pragma once

#include "core/ops/merge.h"

namespace foveal::cpu {

void merge(const core::MergeProblem& problem, const Resources& resources);

}  // namespace foveal::cpu
