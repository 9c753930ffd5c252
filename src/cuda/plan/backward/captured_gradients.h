// Plans the sums that the gradients of a score function's tensors need.
#pragma once

#include <array>

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"
#include "kernels/backward/workspace.h"

namespace foveal::cuda {

class PlannedCapturedSums {
 public:
  /// Adds the kernel that clears the sums.
  PlannedCapturedSums(LaunchPlan& plan, const core::BackwardProblem& problem);

  /// A bit for each tensor that has sums.
  [[nodiscard]] int learned() const { return learned_; }
  [[nodiscard]] CapturedSums in(void* workspace) const;

  /// Adds the kernels that turn the sums into gradients. `state` is the dK/dV kernel's ScheduleState.
  void finish(LaunchPlan& plan, const core::BackwardProblem& problem, Address state) const;

 private:
  int learned_ = 0;
  Address sums_{};
  std::array<std::size_t, kMaxCapturedTensors> offsets_{};
};

}  // namespace foveal::cuda
