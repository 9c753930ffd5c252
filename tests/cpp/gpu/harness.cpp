#include "harness.h"

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <stdexcept>
#include <string>

#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/nvrtc.h"

namespace foveal::test {
namespace {

constexpr int kHopper = 90;
constexpr std::string_view kInclude = "#include \"";

/// The JIT knows only the library's headers, so the tests' own, included by bare name, are pasted in.
std::string kernel_text(std::string_view file) {
  const auto path = std::filesystem::path("tests/cpp/gpu/device") / file;
  std::ifstream stream(path);
  if (!stream) throw std::runtime_error(path.string() + " was not found: run from the repository root");
  std::string text;
  for (std::string line; std::getline(stream, line);) {
    if (line == "#pragma once") line.clear();
    const bool own_header = line.starts_with(kInclude) && line.find('/') == std::string::npos;
    text += own_header ? kernel_text(line.substr(kInclude.size(), line.size() - kInclude.size() - 1))
                       : line + '\n';
  }
  return text;
}

bool has_gpu() {
  try {
    return cuda::device_count() > 0 && cuda::device_info(0).capability == kHopper;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

Kernel::Kernel(std::string_view file, std::string_view name, int threads, const cuda::KernelConfig& config)
    : source_(config.instantiate({"foveal_test", "rules/portable.h", "test::" + std::string(name)}, threads)),
      threads_(threads) {
  source_.text.insert(0, kernel_text(file));
}

std::string Kernel::why_not_run() const {
  if (has_gpu()) return {};
  try {
    cuda::nvrtc::version(kHopper);
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  cuda::compile_cached(source_, kHopper);
  return "compiled, but running needs a Hopper GPU";
}

void Kernel::run_and_wait(const cuda::LaunchPlan& plan) {
  plan.run({});
  auto finished = std::async(std::launch::async, [] {
    const cuda::DeviceScope scope(0);
    cuda::check(cuda::driver().cuStreamSynchronize(nullptr), "running a test's kernel");
  });
  // Only the end of the process stops a kernel that is stuck at a barrier.
  if (finished.wait_for(std::chrono::seconds(10)) == std::future_status::timeout) {
    ADD_FAILURE() << "the kernel hangs";
    std::cout.flush();
    std::_Exit(EXIT_FAILURE);
  }
  finished.get();
}

std::shared_ptr<void> upload(const void* data, std::size_t bytes) {
  const cuda::DeviceScope scope(0);
  CUdeviceptr address = 0;
  cuda::check(cuda::driver().cuMemAlloc(&address, bytes), "allocating device memory");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver gives addresses as integers.
  std::shared_ptr<void> memory(reinterpret_cast<void*>(address), [address](void* /*pointer*/) {
    const cuda::DeviceScope freeing(0);
    cuda::driver().cuMemFree(address);
  });
  cuda::check(cuda::driver().cuMemcpyHtoD(address, data, bytes), "copying to the device");
  return memory;
}

void download(void* destination, const void* source, std::size_t bytes) {
  cuda::copy_to_host(destination, source, bytes, 0, nullptr);
}

}  // namespace foveal::test
