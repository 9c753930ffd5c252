// Writes the few lines of source that name one configuration of a kernel.
#pragma once

#include <string>
#include <string_view>

#include "cuda/jit.h"
#include "foveal/tensor.h"

namespace foveal::cuda {

/// A kernel is a class template over its configuration, with a type `Params` and a function `run`.
struct KernelTemplate {
  std::string_view entry;
  std::string_view header;
  std::string_view name;
};

class KernelConfig {
 public:
  KernelConfig& number(std::string_view name, int value);
  KernelConfig& flag(std::string_view name, bool value);
  KernelConfig& constant(std::string_view name, std::string_view value);
  KernelConfig& nested(std::string_view name, const KernelConfig& members);
  KernelConfig& type(std::string_view name, std::string_view value);
  KernelConfig& type(std::string_view name, DType value);

  /// The compiler leaves registers for `resident_blocks` on each multiprocessor.
  [[nodiscard]] KernelSource instantiate(const KernelTemplate& kernel, int threads,
                                         int resident_blocks = 1) const;

 private:
  KernelConfig& member(std::string_view kind, std::string_view name, std::string_view value);

  std::string members_;
};

}  // namespace foveal::cuda
