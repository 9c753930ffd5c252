#include "cuda/runtime/jit.h"

#include <fmt/format.h>

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_cache.h"
#include "cuda/runtime/nvrtc.h"

namespace foveal::cuda {
namespace {

/// Lets this thread load a kernel while a CUDA graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(exchange_(&mode_), "relaxing the capture mode"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { exchange_(&mode_); }

 private:
  decltype(Driver::cuThreadExchangeStreamCaptureMode) exchange_ = driver().cuThreadExchangeStreamCaptureMode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

void allow_all_shared_memory(CUkernel kernel, int device) {
  const Driver& api = driver();
  CUdevice handle = 0;
  int available = 0;
  int fixed = 0;
  check(api.cuDeviceGet(&handle, device), "finding a device");
  check(api.cuDeviceGetAttribute(&available, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle),
        "reading a device's properties");
  check(api.cuKernelGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, handle),
        "reading a kernel's properties");
  check(api.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, available - fixed, kernel,
                                 handle),
        "granting a kernel shared memory");
}

/// The library stays loaded until the process ends, since a captured graph may refer to it.
CUkernel load_cubin(const std::string& cubin, const std::string& entry, int device) {
  const Driver& api = driver();
  const std::string loading =
      fmt::format("loading {}, compiled by NVRTC {}", entry, nvrtc::version(device_info(device).capability));
  const RelaxedCapture relaxed;
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  check(api.cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        loading.c_str());
  check(api.cuLibraryGetKernel(&kernel, library, entry.c_str()), loading.c_str());
  allow_all_shared_memory(kernel, device);
  // Else the driver would load it at its launch, when the call's earlier kernels are already in the stream.
  CUfunction in_current_context = nullptr;
  check(api.cuKernelGetFunction(&in_current_context, kernel), loading.c_str());
  return kernel;
}

/// One kernel on one device. Threads that ask at once share the work. After a failure the next one tries
/// again.
class Slot {
 public:
  /// Null until `load` has succeeded.
  [[nodiscard]] CUkernel kernel() const { return kernel_; }

  /// Needs no context, so any thread may do it.
  void compile(const KernelSource& source, int device) {
    const std::scoped_lock lock(mutex_);
    if (kernel_ != nullptr || !cubin_.empty()) return;
    const int capability = device_info(device).capability;
    nvrtc::require_loadable(capability);
    cubin_ = compile_cached(source, capability).cubin;
  }

  /// Follows a `compile` that succeeded.
  CUkernel load(const KernelSource& source, int device) {
    const std::scoped_lock lock(mutex_);
    if (kernel_ == nullptr) {
      kernel_ = load_cubin(cubin_, source.entry, device);
      cubin_.clear();
      cubin_.shrink_to_fit();
    }
    return kernel_;
  }

 private:
  std::mutex mutex_;
  std::string cubin_;
  std::atomic<CUkernel> kernel_ = nullptr;
};

class Slots {
 public:
  Slot& operator[](const KernelSource& source) {
    const std::scoped_lock lock(mutex_);
    return slots_[source];
  }

 private:
  struct Hash {
    std::size_t operator()(const KernelSource& source) const { return std::hash<std::string>{}(source.text); }
  };
  struct Equal {
    bool operator()(const KernelSource& a, const KernelSource& b) const {
      return a.entry == b.entry && a.text == b.text;
    }
  };

  std::mutex mutex_;
  std::unordered_map<KernelSource, Slot, Hash, Equal> slots_;
};

Slots& slots_of(int device) {
  static std::vector<Slots> all(static_cast<std::size_t>(device_count()));
  return all.at(static_cast<std::size_t>(device));
}

std::string cache_key(const KernelSource& source, int capability) {
  return nvrtc::fingerprint(capability) + '\n' + source.entry + '\n' + source.text;
}

}  // namespace

CompiledKernel compile_cached(const KernelSource& source, int capability) {
  const KernelCache cache(cache_directory());
  const std::string key = cache_key(source, capability);
  if (auto found = cache.find(key)) return std::move(*found);
  CompiledKernel kernel = nvrtc::compile(source, capability);
  cache.store(key, kernel);
  return kernel;
}

bool is_cached(const KernelSource& source, int capability) {
  return KernelCache(cache_directory()).find(cache_key(source, capability)).has_value();
}

std::vector<CUkernel> load_kernels(std::span<const KernelSource> sources, int device) {
  Slots& slots = slots_of(device);
  std::vector<CUkernel> kernels(sources.size());
  std::vector<std::future<void>> compiles;
  for (std::size_t at = 0; at < sources.size(); ++at) {
    Slot& slot = slots[sources[at]];
    kernels[at] = slot.kernel();
    if (kernels[at] != nullptr) continue;
    // This thread takes the first one itself.
    compiles.push_back(std::async(compiles.empty() ? std::launch::deferred : std::launch::async,
                                  [&slot, &source = sources[at], device] { slot.compile(source, device); }));
  }
  for (std::future<void>& compile : compiles) compile.get();
  // Only this thread has the caller's context.
  for (std::size_t at = 0; at < sources.size(); ++at) {
    if (kernels[at] == nullptr) kernels[at] = slots[sources[at]].load(sources[at], device);
  }
  return kernels;
}

}  // namespace foveal::cuda
