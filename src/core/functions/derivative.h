// Differentiates a graph in forward mode. Unlike reverse mode, that never multiplies by what `where` has
// rejected, so a NaN there does no harm.
#pragma once

#include "core/functions/graph.h"

namespace foveal::core {

/// Adds the nodes for d(result) / d(input), and returns the last. Both are real.
int differentiate(Graph& graph, int result, int input);

}  // namespace foveal::core
