// Checks the tensors that are laid over the scores: masks, biases and the biases' gradients.
#pragma once

#include <cstddef>

#include "core/checks/arguments.h"
#include "core/checks/sizes.h"
#include "core/problem.h"

namespace foveal::core {

/// Broadcasts by PyTorch's rule: missing axes are the leading ones.
InputBroadcast make_broadcast(const char* name, const TensorView& tensor, const Sizes& sizes,
                              Arguments& arguments);

/// `model` has passed `make_broadcast`.
OutputBroadcast make_broadcast_gradient(const char* name, const MutableTensorView& tensor,
                                        const TensorView& model, const Sizes& sizes, Arguments& arguments);

rules::ColumnMask make_column_mask(const ColumnMask& mask, const rules::Origin& origin, const Sizes& sizes,
                                   Arguments& arguments);

/// "bias", or "bias[0]" and "bias[1]" if there is a second.
const char* bias_name(std::size_t index, bool has_second);

/// The most rows of one sequence that all masks and biases cover, and the argument that covers fewest.
struct Coverage {
  const char* name = "";
  int rows = rules::kMaxRows;
};

Coverage query_coverage(const Problem& problem);
Coverage key_coverage(const Problem& problem);

}  // namespace foveal::core
