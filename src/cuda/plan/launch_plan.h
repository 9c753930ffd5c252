// A plan for the GPU: kernels to launch in order, and the workspace that they share.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "core/plan.h"
#include "cuda/runtime/jit.h"

namespace foveal::cuda {

/// An address that may be known only once the workspace is. The default is null.
struct Address {
  const void* pointer = nullptr;
  bool in_workspace = false;
  std::size_t offset = 0;

  template <class T = void>
  [[nodiscard]] T* in(void* workspace) const {
    void* base = in_workspace ? workspace : const_cast<void*>(pointer);
    return reinterpret_cast<T*>(static_cast<std::byte*>(base) + offset);
  }
};

struct Geometry {
  i64 blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  /// More than 1 needs compute capability 9.0.
  int cluster_blocks = 1;
};

/// Refuses more tiles than kernels can number in 32 bits.
void check_count(i64 tiles);

template <class MakeParams>
auto params_of_turn(const MakeParams& make_params, void* workspace, int turn) {
  if constexpr (std::is_invocable_v<MakeParams, void*, int>) {
    return make_params(workspace, turn);
  } else {
    return make_params(workspace);
  }
}

class LaunchPlan final : public core::Plan {
 public:
  explicit LaunchPlan(int device) : device_(device) {}

  Address reserve(std::size_t bytes);

  /// Adds a kernel, unless its grid is empty. `make_params(workspace)` returns its one argument. Within
  /// `in_turns`, it may also take the turn's number.
  template <class MakeParams>
  void launch(KernelSource source, const Geometry& geometry, MakeParams make_params) {
    add(std::move(source), geometry, [make_params](void* workspace, const Launcher& launcher) {
      auto params = params_of_turn(make_params, workspace, launcher.turn);
      static_assert(sizeof(params) <= 4096, "drivers before CUDA 12.1 take no more");
      launcher.enqueue(&params);
    });
  }

  /// The kernels that `add_kernels()` adds run in their order that many times. A plan has only one such loop.
  template <class AddKernels>
  void in_turns(int turns, AddKernels add_kernels) {
    loop_ = {.turns = turns, .begin = steps_.size()};
    add_kernels();
    loop_.end = steps_.size();
  }

  /// Adds a line to the description. Few plans are ever described, so the text is made on demand.
  void note(std::function<std::string()> line) { notes_.push_back(std::move(line)); }

  [[nodiscard]] std::vector<std::string> notes() const;
  [[nodiscard]] const std::vector<KernelSource>& sources() const { return sources_; }

  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::string describe() const override;
  void run(const Resources& resources) const override;

 private:
  struct Launcher {
    CUkernel kernel;
    Geometry geometry;
    void* stream;
    /// The kernel may set itself up while the previous one ends; see ptx::follow_previous_kernel.
    bool starts_early;
    int turn;

    void enqueue(void* params) const;
  };

  using Step = std::function<void(void* workspace, const Launcher&)>;

  void add(KernelSource source, const Geometry& geometry, Step step);

  struct Loop {
    int turns = 0;
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  int device_;
  Loop loop_;
  std::size_t workspace_bytes_ = 0;
  std::vector<KernelSource> sources_;
  std::vector<std::pair<Geometry, Step>> steps_;
  std::vector<std::function<std::string()>> notes_;
};

}  // namespace foveal::cuda
