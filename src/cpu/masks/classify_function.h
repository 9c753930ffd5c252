// Finds which blocks a mask function hides, and which it shows whole.
#pragma once

#include "core/problem.h"

namespace foveal::cpu {

/// Blocks that the band hides count as hidden.
void classify_function(const core::Problem& problem, const rules::BlockClasses& classes, int threads);

}  // namespace foveal::cpu
