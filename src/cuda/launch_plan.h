// A plan for the GPU: kernels to launch in order, and the workspace that they share.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/plan.h"
#include "cuda/jit.h"

namespace foveal::cuda {

/// An address that may be known only once the workspace is.
struct Address {
  const void* pointer = nullptr;
  bool in_workspace = false;
  std::size_t offset = 0;

  template <class T = void>
  T* in(void* workspace) const {
    return static_cast<T*>(in_workspace ? static_cast<std::byte*>(workspace) + offset
                                        : const_cast<void*>(pointer));
  }
};

struct Geometry {
  long long blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  /// The kernel may start before the previous one ends, and itself waits for that one's results.
  bool starts_early = false;
};

class LaunchPlan final : public core::Plan {
 public:
  explicit LaunchPlan(int device) : device_(device) {}

  Address reserve(std::size_t bytes);

  /// Adds a kernel, unless its grid is empty. `make_params(workspace)` returns its one argument.
  template <class MakeParams>
  void launch(KernelSource source, const Geometry& geometry, MakeParams make_params) {
    if (geometry.blocks == 0) return;
    sources_.push_back(std::move(source));
    steps_.emplace_back([geometry, make_params](CUfunction function, const Resources& resources) {
      auto params = make_params(resources.workspace);
      enqueue(function, geometry, &params, resources.stream);
    });
  }

  /// Adds a line to the description.
  void note(const std::string& line) { description_ += line + '\n'; }

  [[nodiscard]] const std::vector<KernelSource>& sources() const { return sources_; }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::string describe() const override { return description_; }
  void run(const Resources& resources) const override;

 private:
  static void enqueue(CUfunction function, const Geometry& geometry, void* params, void* stream);

  int device_;
  std::size_t workspace_bytes_ = 0;
  std::vector<KernelSource> sources_;
  std::vector<std::function<void(CUfunction, const Resources&)>> steps_;
  std::string description_;
};

}  // namespace foveal::cuda
