// A user's function with the tensors and numbers of one call.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/functions/program.h"
#include "foveal/function.h"

namespace foveal::core {

struct BoundFunction {
  const Program& program;
  std::vector<TensorView> tensors;
  std::vector<std::int64_t> integers;
  std::vector<float> floats;
};

/// Null if the call has no such function.
using SharedFunction = std::shared_ptr<const BoundFunction>;

/// For each of the score function's first tensors, its gradient if that is wanted.
using CapturedGradients = std::vector<std::optional<MutableTensorView>>;

/// Every tensor must be on `device`, which is that of the argument named `leader`.
SharedFunction bind(const Function& function, Role role, Device device, const char* leader = "q");

void check_gradients(const CapturedGradients& gradients, const BoundFunction* function, Device device);

template <class Memory>
i64 element_count(const BasicTensorView<Memory>& tensor) {
  i64 count = 1;
  for (std::size_t axis = 0; axis < tensor.rank; ++axis) count *= tensor.shape[axis];
  return count;
}

}  // namespace foveal::core
