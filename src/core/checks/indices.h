// Validates the contents of the index tensors that say where sequences and keys live.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace foveal::core {

enum class Pass : std::uint8_t { forward, backward, quantise };

/// For a packed layout that the host can read. Messages call its boundaries `name`, and its rows those of
/// `tensor`.
void check_boundaries(const char* name, const char* tensor, const rules::Layout& layout, int batch_size);

/// Throws std::invalid_argument, naming the first fault. The host must be able to read the index arrays.
void check_indices(const Problem& problem, Pass pass);

}  // namespace foveal::core
