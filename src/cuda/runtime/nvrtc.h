// NVRTC, the run-time compiler, itself loaded at run time. Nothing here needs a GPU.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cuda/runtime/jit.h"

namespace foveal::cuda::nvrtc {

/// Folders to try after a copy that the process has already loaded and before the system's. Call it before
/// anything else here.
void set_search_path(std::vector<std::filesystem::path> folders);

/// Of the NVRTC that compiles for GPUs of that compute capability, such as "13.0". Like the functions below,
/// throws std::runtime_error, saying what to install, if there is none.
std::string version(int capability);

/// What it compiles for: `capability`, or an earlier one whose kernels run on such a GPU.
int architecture(int capability);

/// Also throws if this machine's driver cannot load its kernels, which may still be compiled for another.
void require_loadable(int capability);

/// Everything but the source that decides what `compile` returns: compiler, options and embedded headers.
std::string fingerprint(int capability);

/// Throws std::runtime_error with the compiler's messages if the source does not compile.
CompiledKernel compile(const KernelSource& source, int capability);

}  // namespace foveal::cuda::nvrtc
