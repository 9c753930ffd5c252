// Checks the tensor arguments of one call, one at a time, and restates them as the back ends address them.
#pragma once

#include <array>
#include <cstddef>

#include "core/checks/form.h"
#include "core/problem.h"

namespace foveal::core {

/// Element types are the caller's to check, but for those of index tensors.
class Arguments {
 public:
  /// Every tensor must be on `device`, which is that of the argument named `leader`.
  explicit Arguments(Device device, const char* leader = "q") : device_(device), leader_(leader) {}

  InputRows input(const char* name, const TensorView& tensor, const Form& form);

  /// Comes after the inputs, so that it can be told apart from them.
  OutputRows output(const char* name, const MutableTensorView& tensor, const Form& form);

  /// A vector of `axis.size` indices.
  rules::IndexArray indices(const char* name, const TensorView& tensor, const Axis& axis);

 private:
  struct Start {
    const char* name = nullptr;
    const void* address = nullptr;
  };

  void check(const char* name, const TensorView& tensor, const Form& form);

  Device device_;
  const char* leader_;
  /// Where the tensors that were checked so far begin, but for empty ones. Has room for those of any call.
  std::array<Start, 40> starts_{};
  std::size_t start_count_ = 0;
};

}  // namespace foveal::core
