// append_kv on the CPU.
#pragma once

#include "core/ops/append.h"

namespace foveal::cpu {

void append_kv(const core::AppendProblem& problem, const Resources& resources);

}  // namespace foveal::cpu
