// The host's side of kernels/tiles/channels.cuh.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "kernels/tiles/rows.h"

namespace foveal::cuda {

/// How many channels a thread moves at once where every tensor allows it. Otherwise it moves one.
inline constexpr int kVectorWidth = 8;

/// Whether each row of `size` channels is a whole number of aligned vectors of `width`.
template <class Memory>
bool has_vectors(const core::BasicRows<Memory>& tensor, int size, int width = kVectorWidth) {
  const rules::Strides& strides = tensor.strides;
  return strides.channel == 1 && (size | strides.outer | strides.row | strides.head) % width == 0 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % (width * core::size_of(tensor.dtype)) == 0;
}

template <class Memory>
Rows kernel_rows(const core::BasicRows<Memory>& tensor, int size) {
  return {.data = const_cast<void*>(tensor.data), .strides = tensor.strides, .width = size};
}

}  // namespace foveal::cuda
