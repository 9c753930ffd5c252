// The headers under rules/ and kernels/, as they were when the library was built. CMake writes the
// definitions.
#pragma once

#include <span>
#include <string_view>

namespace foveal::cuda {

struct EmbeddedHeader {
  /// As it is included, such as "kernels/ptx/barrier.cuh".
  const char* name;
  const char* text;
};

std::span<const EmbeddedHeader> embedded_headers();

/// The SHA-256 of all names and texts, in hexadecimal.
std::string_view embedded_headers_digest();

}  // namespace foveal::cuda
