// Writes the output rows that belong to no sequence.
#pragma once

#include "core/problem.h"

namespace foveal::cpu {

void fill_padding(const core::ForwardProblem& problem, int threads);
void fill_padding(const core::BackwardProblem& problem, int threads);

}  // namespace foveal::cpu
