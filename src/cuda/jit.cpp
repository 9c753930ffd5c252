#include "cuda/jit.h"

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/kernel_cache.h"
#include "cuda/nvrtc.h"

namespace foveal::cuda {
namespace {

/// Lets this thread load a module while a CUDA graph is being captured.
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

void allow_all_shared_memory(CUfunction function, int device) {
  const Driver& api = driver();
  CUdevice handle = 0;
  int available = 0;
  int fixed = 0;
  check(api.cuDeviceGet(&handle, device), "finding a device");
  check(api.cuDeviceGetAttribute(&available, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle),
        "reading a device's properties");
  check(api.cuFuncGetAttribute(&fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function),
        "reading a kernel's properties");
  check(api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, available - fixed),
        "granting a kernel shared memory");
}

/// The module stays loaded until the process ends, since a captured graph may refer to it.
CUfunction compile_and_load(const KernelSource& source, int device) {
  const CompiledKernel kernel = compile_cached(source, device_info(device).capability);
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  check(driver().cuModuleLoadData(&module, kernel.cubin.data()),
        ("loading a kernel compiled by NVRTC " + nvrtc::version()).c_str());
  check(driver().cuModuleGetFunction(&function, module, source.entry.c_str()),
        ("looking up the kernel " + source.entry).c_str());
  allow_all_shared_memory(function, device);
  return function;
}

/// One kernel on one device.
class Slot {
 public:
  /// Null until `load` has succeeded.
  [[nodiscard]] CUfunction function() const { return function_; }

  /// Threads that ask at once share one compile. After a failure the next one tries again.
  CUfunction load(const KernelSource& source, int device) {
    const std::scoped_lock lock(loading_);
    if (function_ == nullptr) function_ = compile_and_load(source, device);
    return function_;
  }

 private:
  std::mutex loading_;
  std::atomic<CUfunction> function_ = nullptr;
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

std::vector<CUfunction> load_kernels(std::span<const KernelSource> sources, int device) {
  Slots& slots = slots_of(device);
  std::vector<CUfunction> functions(sources.size());
  std::vector<std::future<void>> loads;
  for (std::size_t at = 0; at < sources.size(); ++at) {
    Slot& slot = slots[sources[at]];
    functions[at] = slot.function();
    if (functions[at] != nullptr) continue;
    // This thread takes the first one itself.
    loads.push_back(std::async(loads.empty() ? std::launch::deferred : std::launch::async,
                               [&slot, &source = sources[at], &function = functions[at], device] {
                                 function = slot.load(source, device);
                               }));
  }
  for (std::future<void>& load : loads) load.get();
  return functions;
}

}  // namespace foveal::cuda
