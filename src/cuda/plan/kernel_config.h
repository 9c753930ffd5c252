// Writes the few lines of source that name one configuration of a kernel. The kernel's concept declares what
// the members mean.
#pragma once

#include <fmt/format.h>

#include <string_view>

#include "cuda/runtime/jit.h"
#include "foveal/tensor.h"
#include "rules/features.h"

namespace foveal::cuda {

/// A kernel is a class template over its configuration, with a type `Params` and a function `run`.
struct KernelTemplate {
  std::string_view entry;
  std::string_view header;
  std::string_view name;
};

/// Its name in a kernel.
std::string_view device_type(DType dtype);

class KernelConfig {
 public:
  KernelConfig& number(std::string_view name, int value);
  KernelConfig& flag(std::string_view name, bool value);
  KernelConfig& constant(std::string_view name, std::string_view value);
  KernelConfig& features(std::string_view name, Features value);
  KernelConfig& nested(std::string_view name, const KernelConfig& members);
  KernelConfig& type(std::string_view name, std::string_view value);
  KernelConfig& type(std::string_view name, DType value) { return type(name, device_type(value)); }
  KernelConfig& members(std::string_view text);

  /// The compiler leaves registers for `resident_blocks` on each SM.
  [[nodiscard]] KernelSource instantiate(const KernelTemplate& kernel, int threads,
                                         int resident_blocks = 1) const;

 private:
  [[nodiscard]] std::string_view text() const { return {members_.data(), members_.size()}; }

  /// Every warm call writes its configuration, so the formats are compiled and the text stays off the heap.
  fmt::basic_memory_buffer<char, 2048> members_;
};

}  // namespace foveal::cuda
