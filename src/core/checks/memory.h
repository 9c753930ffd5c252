// Checks of where a tensor argument lies. Each throws std::invalid_argument, naming the argument.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/text.h"

namespace foveal::core {

/// `device` is that of the argument named `leader`.
inline void check_device(const char* name, const TensorView& tensor, const char* leader, Device device) {
  if (tensor.device != device) {
    refuse("{} is on {}, but must be on {}'s device, {}", name, tensor.device, leader, device);
  }
}

// The rest are for tensors that are not empty.

inline void check_address(const char* name, const TensorView& tensor) {
  if (tensor.data == nullptr) {
    refuse("{} has shape {} and a null pointer; only an empty tensor needs no data", name, shape_of(tensor));
  }
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    refuse("{} starts in the middle of an element: the address of a {} tensor must be a multiple of {}", name,
           tensor.dtype, size_of(tensor.dtype));
  }
}

/// Strides of 0 let a few bytes stand for any shape, and products of its sizes must not overflow.
inline void check_element_count(const char* name, const TensorView& tensor) {
  constexpr i64 kMaxElements = i64{1} << 60;
  i64 count = 1;
  for (std::size_t axis = 0; axis < tensor.rank; ++axis) {
    if (__builtin_mul_overflow(count, tensor.shape[axis], &count) || count > kMaxElements)
      refuse("{} has shape {}, but a tensor may have at most 2^60 elements", name, shape_of(tensor));
  }
}

inline void check_is_not_broadcast(const char* name, const MutableTensorView& output) {
  for (std::size_t axis = 0; axis < output.rank; ++axis) {
    if (output.shape[axis] > 1 && output.strides[axis] == 0) {
      refuse(
          "{} overlaps itself: axis {} has size {} and stride 0, but every element of an output needs its "
          "own memory",
          name, axis, output.shape[axis]);
    }
  }
}

inline void check_is_apart(const char* name, const MutableTensorView& output, const char* other,
                           const void* other_start) {
  if (output.data == other_start)
    refuse("{} shares memory with {}, but an output needs its own", name, other);
}

}  // namespace foveal::core
