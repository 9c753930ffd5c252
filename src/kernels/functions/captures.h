// The numbers and tensors that a call's functions read.
#pragma once

#include "rules/portable.h"

namespace foveal {

/// They travel among a kernel's arguments, where an instruction can take one as its operand. The host chooses
/// their places, and writes those into the functions' source; see cuda/plan/functions/layout.h.
struct alignas(8) Captures {
  static constexpr int kBytes = 640;
  /// For each function.
  static constexpr int kTensors = 12;

  unsigned char bytes[kBytes] = {};

  template <class T>
  [[nodiscard]] FOVEAL_PORTABLE const T& at(int offset) const {
    return *reinterpret_cast<const T*>(bytes + offset);
  }
};

/// A tensor is its address, and then one of these for each axis. The stride counts bytes.
template <class Size>
struct CapturedAxis {
  Size size;
  Size stride;
};

/// For each of the score function's tensors that needs a gradient, an AtomicSum or a rules::ExactSum for each
/// element.
struct CapturedSums {
  void* of_tensors[Captures::kTensors] = {};
};

}  // namespace foveal
