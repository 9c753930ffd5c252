#include "cuda/runtime/driver.h"

#include <fmt/format.h>

#include <stdexcept>
#include <string>

#include "cuda/runtime/shared_library.h"

namespace foveal::cuda {
namespace {

constexpr const char* kRemedy = "foveal's GPU back ends need an NVIDIA driver for CUDA 12 or later";

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", fmt::underlying(result));
  }
  return fmt::format("{} ({})", meaning, name);
}

void* open_library() { return dlopen("libcuda.so.1", RTLD_NOW); }

Driver load() {
  void* library = open_library();
  if (library == nullptr)
    throw std::runtime_error(std::string("libcuda.so.1 could not be loaded: ") + kRemedy);
  Driver api;
#define FOVEAL_BIND(function) bind_symbol(api.function, library, FOVEAL_SYMBOL_NAME(function), kRemedy);
  FOVEAL_DRIVER_FUNCTIONS(FOVEAL_BIND)
#undef FOVEAL_BIND
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    throw std::runtime_error(fmt::format("the NVIDIA driver could not start: {}", describe(api, result)));
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver api = load();
  return api;
}

int driver_cuda_version() {
  void* library = open_library();
  if (library == nullptr) return 0;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  bind_symbol(get_version, library, FOVEAL_SYMBOL_NAME(cuDriverGetVersion), kRemedy);
  int version = 0;
  return get_version(&version) == CUDA_SUCCESS ? version / 1000 : 0;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error(fmt::format("CUDA failed while {}: {}", action, describe(driver(), result)));
}

}  // namespace foveal::cuda
