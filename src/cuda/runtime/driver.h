// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

// Every function here exists in the drivers of CUDA 12.0.
#define FOVEAL_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)               \
  X(cuCtxGetDevice)                \
  X(cuCtxPopCurrent)               \
  X(cuCtxPushCurrent)              \
  X(cuDeviceGet)                   \
  X(cuDeviceGetAttribute)          \
  X(cuDeviceGetCount)              \
  X(cuDeviceGetName)               \
  X(cuDevicePrimaryCtxRetain)      \
  X(cuGetErrorName)                \
  X(cuGetErrorString)              \
  X(cuInit)                        \
  X(cuKernelGetAttribute)          \
  X(cuKernelGetFunction)           \
  X(cuKernelSetAttribute)          \
  X(cuLaunchKernelEx)              \
  X(cuLibraryGetKernel)            \
  X(cuLibraryLoadData)             \
  X(cuMemAlloc)                    \
  X(cuMemFree)                     \
  X(cuMemcpyDtoHAsync)             \
  X(cuMemcpyHtoD)                  \
  X(cuStreamSynchronize)           \
  X(cuTensorMapEncodeTiled)        \
  X(cuThreadExchangeStreamCaptureMode)

namespace foveal::cuda {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FOVEAL_DECLARE(function) decltype(&::function) function = nullptr;
  FOVEAL_DRIVER_FUNCTIONS(FOVEAL_DECLARE)
#undef FOVEAL_DECLARE
};

/// Loads and initialises the driver on first use. Throws std::runtime_error, saying what is missing.
const Driver& driver();

/// The major version of CUDA that the driver is for, or 0 if there is no driver. It does not start the
/// driver.
int driver_cuda_version();

/// Throws std::runtime_error unless the call succeeded. `action` reads like "launching a kernel".
void check(CUresult result, const char* action);

}  // namespace foveal::cuda
