// Validates the contents of the index tensors that say where sequences live.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace foveal::core {

enum class Pass : std::uint8_t { forward, backward };

/// Throws std::invalid_argument, naming the first fault. On a GPU this waits for `stream`.
void check_indices(const Problem& problem, Pass pass, void* stream);

}  // namespace foveal::core
