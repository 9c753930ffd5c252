// Validates the contents of the index tensors that say where sequences live.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace foveal::core {

enum class Pass : std::uint8_t { forward, backward };

/// For a packed layout that the host can read. Messages call its boundaries `name`, and its rows those of
/// `tensor`.
void check_boundaries(const char* name, const char* tensor, const rules::Layout& layout, int batch_size);

/// Reading a GPU's index tensors costs a synchronisation, so there it is done only on request.
bool indices_are_checked(Device device);

/// Throws std::invalid_argument, naming the first fault. On a GPU this waits for `stream`.
void check_indices(const Problem& problem, Pass pass, void* stream);

}  // namespace foveal::core
