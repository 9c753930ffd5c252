// Moves one row of a tensor, of any floating-point dtype and channel stride, to or from floats.
#pragma once

#include <span>

#include "core/problem.h"
#include "cpu/tensors/elements.h"

namespace foveal::cpu {

/// Moving one channel takes about as long as this many vectorised multiplications.
inline constexpr double kChannelCost = 8;

/// `row` is the offset of channel 0.
inline void load_row(const core::InputRows& tensor, i64 row, std::span<float> values) {
  with_element(tensor.dtype, [&]<class Element>(Element) {
    const auto* from = static_cast<const typename Element::Stored*>(tensor.data) + row;
    const i64 stride = tensor.strides.channel;
    for (i64 at = 0; float& value : values) value = Element::widen(from[at++ * stride]);
  });
}

template <class Narrow>
void store_row(const core::OutputRows& tensor, i64 row, std::span<const float> values, Narrow narrow) {
  auto* to = static_cast<decltype(narrow(0.0F))*>(tensor.data) + row;
  const i64 stride = tensor.strides.channel;
  for (i64 at = 0; const float value : values) to[at++ * stride] = narrow(value);
}

inline void store_row(const core::OutputRows& tensor, i64 row, std::span<const float> values) {
  with_element(tensor.dtype, [&]<class Element>(Element) {
    store_row(tensor, row, values, [](float value) { return Element::narrow(value); });
  });
}

}  // namespace foveal::cpu
