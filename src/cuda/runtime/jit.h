// From a few lines of source to a kernel that can be launched: memory cache, then disk cache, then NVRTC.
#pragma once

#include <cuda.h>

#include <span>
#include <string>
#include <vector>

namespace foveal::cuda {

struct KernelSource {
  /// The name of the `extern "C"` kernel that `text` defines.
  std::string entry{};
  /// May include any header under rules/ and kernels/.
  std::string text{};
};

struct CompiledKernel {
  std::string cubin{};
  /// The compiler's report: registers, spills and lost asynchrony.
  std::string log{};
};

/// Needs no GPU. `capability` 90 compiles for sm_90a.
CompiledKernel compile_cached(const KernelSource& source, int capability);

bool is_cached(const KernelSource& source, int capability);

/// One kernel for each source, allowed all of the device's shared memory. Those not yet compiled are compiled
/// side by side. A context of the device must be current, but the kernels belong to none: each launch runs in
/// its stream's context, and contexts may come and go.
std::vector<CUkernel> load_kernels(std::span<const KernelSource> sources, int device);

}  // namespace foveal::cuda
