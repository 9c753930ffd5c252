// What the caller lends to a call.
#pragma once

#include <cstddef>

namespace foveal {

inline constexpr std::size_t kWorkspaceAlignment = 256;

/// What a call may use while it runs.
struct Resources {
  /// Scratch memory on the tensors' device, aligned to kWorkspaceAlignment. It may hold anything.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  /// A cudaStream_t of the tensors' device; null is the default stream of the thread's CUDA context, or
  /// of the primary context if the thread has none on that device.
  void* stream = nullptr;
  /// CPU threads, up to 4,096; 0 takes OpenMP's default.
  int threads = 0;
};

}  // namespace foveal
