// Launches one of the small kernels in kernels/passes.
#pragma once

#include "cuda/plan/kernel_config.h"
#include "cuda/plan/launch_plan.h"
#include "kernels/passes/params.h"

namespace foveal::cuda {

template <class MakeParams>
void launch_pass(LaunchPlan& plan, const KernelTemplate& kernel, const KernelConfig& config, i64 blocks,
                 MakeParams make_params) {
  plan.launch(config.instantiate(kernel, passes::kThreads), {.blocks = blocks, .threads = passes::kThreads},
              make_params);
}

/// Blocks for a kernel in which each thread takes one of `count` things.
inline i64 blocks_for(i64 count) { return ceil_div<i64>(count, passes::kThreads); }

/// Part of the workspace that must start as zeros.
struct Cleared {
  Address address{};
  i64 bytes = 0;

  [[nodiscard]] i64 pieces() const { return ceil_div<i64>(bytes, 16); }
  [[nodiscard]] passes::Pieces in(void* workspace) const { return {address.in(workspace), pieces()}; }
};

/// Room in the workspace, and the kernel that clears it.
inline Address reserve_zeros(LaunchPlan& plan, std::size_t bytes) {
  const Cleared room{plan.reserve(bytes), static_cast<i64>(bytes)};
  launch_pass(plan, {"foveal_clear", "kernels/passes/clear.cuh", "passes::Clear"}, {},
              blocks_for(room.pieces()), [room](void* workspace) { return room.in(workspace); });
  return room.address;
}

}  // namespace foveal::cuda
