// Compiled kernels on disk, one file each. Whatever goes wrong here is a miss and never an error.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "cuda/runtime/jit.h"

namespace foveal::cuda {

/// $FOVEAL_CACHE_DIR, $XDG_CACHE_HOME/foveal or $HOME/.cache/foveal; empty if none of the three is set.
std::filesystem::path cache_directory();

class KernelCache {
 public:
  /// With an empty path nothing is kept.
  explicit KernelCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  /// An entry counts only if it is intact, was stored under this very key, and no other user can write it.
  [[nodiscard]] std::optional<CompiledKernel> find(std::string_view key) const;

  /// Readers in any process see the old entry or the new one, never a mixture.
  void store(std::string_view key, const CompiledKernel& kernel) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path directory_;
};

}  // namespace foveal::cuda
