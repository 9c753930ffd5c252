// Plans the sums that the gradients of biases need.
#pragma once

#include <optional>

#include "cuda/plan/attention.h"
#include "cuda/runtime/device.h"
#include "kernels/backward/workspace.h"
#include "kernels/schedule/schedule.h"

namespace foveal::cuda {

/// The sums that the kernel owning the keys adds to, for each bias that varies by key and needs a
/// gradient.
class PlannedBiasSums {
 public:
  /// None.
  PlannedBiasSums() = default;
  /// Adds the kernels that clear the sums.
  PlannedBiasSums(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                  int tile_keys);

  /// Given if blocks must keep out of each other's sums.
  [[nodiscard]] const std::optional<ReductionGroups>& reduction_groups() const { return reduction_groups_; }
  [[nodiscard]] std::optional<rules::BroadcastShape> shape(int bias) const;
  [[nodiscard]] BiasSums in(void* workspace, int bias) const;

  /// Adds the kernels that turn the sums into gradients. `state` is the dK/dV kernel's ScheduleState.
  void finish(LaunchPlan& plan, const core::BackwardProblem& problem, Address state) const;

 private:
  std::optional<ReductionGroups> reduction_groups_;
  std::array<BiasSums, 2> sums_{};
  std::array<Address, 2> addresses_{};
};

/// Adds the kernel that turns one bias's sums, laid out as `layout` says, into its gradient.
void finish_bias_gradient(LaunchPlan& plan, const core::OutputBroadcast& gradient, const BiasSums& layout,
                          Address sums, DType sum_dtype, Address state);

/// Whether sequences add to the same sums for each score, of which each head has its own.
bool sums_bias_over_batch(const core::BackwardProblem& problem);

/// Whether the dQ kernel must sum dS along its rows; see kernels/passes/row_gradient.cuh.
bool needs_row_sums(const core::BackwardProblem& problem);

/// Whether dQ needs a kernel of its own, for those sums or to correct delta; see
/// kernels/backward/row_sums.cuh.
inline bool sums_along_rows(const core::BackwardProblem& problem) {
  return needs_row_sums(problem) || problem.corrects_delta();
}

}  // namespace foveal::cuda
