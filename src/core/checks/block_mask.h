// Checks a block mask, and restates it in the terms of rules/block_mask.h.
#pragma once

#include "core/checks/arguments.h"
#include "core/checks/sizes.h"
#include "core/problem.h"

namespace foveal::core {

/// Comes after key_indices and the mask function.
void add_block_mask(Problem& problem, const BlockMask& mask, const Sizes& sizes, Arguments& arguments);

}  // namespace foveal::core
