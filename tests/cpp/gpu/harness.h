// Compiles and runs the small kernels under device/. Their text is read relative to the repository root,
// which must be the working directory.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/plan/kernel_config.h"
#include "cuda/plan/launch_plan.h"

/// Without a Hopper GPU, a test only shows that its kernel compiles.
#define FOVEAL_SKIP_WITHOUT_GPU(kernel) \
  if (const std::string reason = (kernel).why_not_run(); !reason.empty()) GTEST_SKIP() << reason

namespace foveal::test {

class Kernel {
 public:
  /// `name` is a class template in namespace foveal::test, defined by device/`file`.
  Kernel(std::string_view file, std::string_view name, int threads, const cuda::KernelConfig& config = {});

  /// Empty if the kernel can run here. Otherwise it is still compiled, provided that there is a compiler.
  [[nodiscard]] std::string why_not_run() const;

  /// Returns when the kernel has finished.
  template <class Params>
  void run(const Params& params, i64 blocks = 1) const {
    cuda::LaunchPlan plan(0);
    plan.launch(source_, {blocks, threads_, kSharedBytes}, [&params](void* /*workspace*/) { return params; });
    run_and_wait(plan);
  }

 private:
  static constexpr int kSharedBytes = 200 * 1024;

  static void run_and_wait(const cuda::LaunchPlan& plan);

  cuda::KernelSource source_;
  int threads_;
};

std::shared_ptr<void> upload(const void* data, std::size_t bytes);
void download(void* destination, const void* source, std::size_t bytes);

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values)
      : size_(values.size()), memory_(upload(values.data(), size_ * sizeof(T))) {}
  DeviceArray(std::size_t size, T value) : DeviceArray(std::vector<T>(size, value)) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }

  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    download(values.data(), data(), size_ * sizeof(T));
    return values;
  }

 private:
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

}  // namespace foveal::test
