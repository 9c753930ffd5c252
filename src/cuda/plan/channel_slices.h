// Registers hold only so many channels of a result. A wider head takes a launch for each slice, and each
// computes the scores again.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/problem.h"

namespace foveal::cuda {

inline constexpr int kMostChannels = 256;

/// Calls visit(channels) for as few equal slices of a head as registers allow.
template <class Visit>
void for_each_slice(int size, Visit visit) {
  const int width = round_up(ceil_div(size, ceil_div(size, kMostChannels)), 16);
  for (int first = 0; first < size; first += width) visit(Interval{first, lesser(first + width, size)});
}

template <class Memory>
void skip_channels(core::BasicRows<Memory>& rows, int count) {
  using Byte = std::conditional_t<std::is_const_v<Memory>, const std::byte, std::byte>;
  const i64 bytes = count * rows.strides.channel * static_cast<i64>(core::size_of(rows.dtype));
  if (rows.data != nullptr) rows.data = static_cast<Byte*>(rows.data) + bytes;
}

}  // namespace foveal::cuda
