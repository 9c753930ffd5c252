// Neighbouring channels of one row, held as floats by one thread.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/tiles/rows.h"

namespace foveal {

/// More than one channel moves as a vector, which needs a channel stride of 1 and an aligned address.
template <int kCount>
struct Channels {
  float values[kCount] = {};

  /// `row` is the offset of channel 0.
  template <class Element>
  FOVEAL_DEVICE static Channels load(const Rows& tensor, i64 row, int first) {
    const auto stored = *place<Element>(tensor, row, first);
    Channels channels;
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) channels.values[i] = ptx::widen(stored.values[i]);
    return channels;
  }

  template <class Element, class Narrow>
  FOVEAL_DEVICE void store(const Rows& tensor, i64 row, int first, Narrow narrow) const {
    Vector<Element, kCount> stored;
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) stored.values[i] = narrow(values[i]);
    *place<Element>(tensor, row, first) = stored;
  }

  template <class Element>
  FOVEAL_DEVICE void store(const Rows& tensor, i64 row, int first) const {
    store<Element>(tensor, row, first, [](float value) { return ptx::narrow<Element>(value); });
  }

 private:
  template <class Element>
  FOVEAL_DEVICE static Vector<Element, kCount>* place(const Rows& tensor, i64 row, int first) {
    const i64 channel = kCount > 1 ? first : first * tensor.strides.channel;
    return reinterpret_cast<Vector<Element, kCount>*>(static_cast<Element*>(tensor.data) + row + channel);
  }
};

}  // namespace foveal
