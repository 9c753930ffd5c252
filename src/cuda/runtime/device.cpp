#include "cuda/runtime/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "cuda/runtime/driver.h"

namespace foveal::cuda {
namespace {

struct Gpu {
  CUdevice handle = 0;
  DeviceInfo info{};
  /// Retained on first use, since a context takes memory on its GPU, and never released.
  std::atomic<CUcontext> context = nullptr;
};

/// The least that any supported GPU has.
constexpr int kSmallSharedBytes = 99 << 10;

/// Lets a large GPU run the tilings of a small one.
int capped(int shared_bytes) {
  const char* setting = std::getenv("FOVEAL_SMALL_SHARED_MEMORY");
  return setting != nullptr && std::string_view(setting) == "1" ? std::min(shared_bytes, kSmallSharedBytes)
                                                                : shared_bytes;
}

std::vector<Gpu> find_gpus() {
  const Driver& api = driver();
  int count = 0;
  check(api.cuDeviceGetCount(&count), "counting devices");
  std::vector<Gpu> found(static_cast<std::size_t>(count));
  int index = 0;
  for (Gpu& gpu : found) {
    check(api.cuDeviceGet(&gpu.handle, index), "finding a device");
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      check(api.cuDeviceGetAttribute(&value, which, gpu.handle), "reading a device's properties");
      return value;
    };
    std::array<char, 256> name{};
    check(api.cuDeviceGetName(name.data(), name.size(), gpu.handle), "reading a device's name");
    gpu.info = {.index = index++,
                .name = name.data(),
                .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                .sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                .l2_bytes = static_cast<std::size_t>(attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)),
                .shared_bytes = capped(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))};
  }
  return found;
}

std::vector<Gpu>& gpus() {
  static std::vector<Gpu> all = find_gpus();
  return all;
}

Gpu& gpu_at(int index) {
  if (index < 0 || index >= device_count()) {
    throw std::invalid_argument(
        fmt::format("q is on cuda:{}, but the number of visible GPUs is {}", index, device_count()));
  }
  return gpus()[static_cast<std::size_t>(index)];
}

bool has_current_context(const Gpu& gpu) {
  CUcontext current = nullptr;
  check(driver().cuCtxGetCurrent(&current), "reading the current context");
  if (current == nullptr) return false;
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "finding the current context's device");
  return device == gpu.handle;
}

CUcontext primary_context(Gpu& gpu) {
  CUcontext context = gpu.context;
  if (context == nullptr) {
    // Threads that race here all get the same context.
    check(driver().cuDevicePrimaryCtxRetain(&context, gpu.handle), "creating a context");
    gpu.context = context;
  }
  return context;
}

}  // namespace

DeviceInfo typical_device(int capability) {
  const bool large = capability >= 90 && capability < 120;
  const int shared_bytes = large                                  ? 227 << 10
                           : capability == 80 || capability == 87 ? 163 << 10
                                                                  : kSmallSharedBytes;
  return {.name = "a typical GPU",
          .capability = capability,
          .sm_count = large ? 132 : 108,
          .l2_bytes = 50U << 20U,
          .shared_bytes = capped(shared_bytes)};
}

int device_count() { return static_cast<int>(gpus().size()); }

const DeviceInfo& device_info(int index) { return gpu_at(index).info; }

DeviceScope::DeviceScope(int index) {
  Gpu& gpu = gpu_at(index);
  if (has_current_context(gpu)) return;
  check(driver().cuCtxPushCurrent(primary_context(gpu)), "selecting a device");
  pushed_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver.
DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

void copy_to_host(void* destination, const void* source, std::size_t bytes, int device, CUstream stream) {
  if (bytes == 0) return;
  const DeviceScope scope(device);
  check(driver().cuMemcpyDtoHAsync(destination, reinterpret_cast<CUdeviceptr>(source), bytes, stream),
        "copying to the host");
  check(driver().cuStreamSynchronize(stream), "waiting for a copy to the host");
}

}  // namespace foveal::cuda
