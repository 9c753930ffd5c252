// A caller's own score or mask function, as a small program.
//
// Each line is an operation and its operands, with spaces between them. The last line is `return` and one
// operand. This one adds table[h, clamp(j - i, 0, n)] to the score:
//
//   sub j i
//   max %0 0
//   min %1 int0
//   lookup tensor0 h %2
//   add score %3
//   return %4
//
// docs/cpp.md lists the operands and the operations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "foveal/tensor.h"

namespace foveal {

inline constexpr std::size_t kMaxCapturedTensors = 12;

/// Only the program and the tensors' dtypes are compiled in, so new values and sizes need no new kernel.
struct Function {
  std::string program{};
  /// On q's device, and of any dtype but fp8.
  std::vector<TensorView> tensors{};
  std::vector<std::int64_t> integers{};
  std::vector<float> floats{};
};

}  // namespace foveal
