// Plans the room for a backward's stored dS, and the kernels that read it.
#pragma once

#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/stored/tiling.h"
#include "cuda/plan/pass_launch.h"

namespace foveal::cuda::sm90::stored {

struct PlannedLayout {
  Address panels;
  Portions portions;
  /// The tiles of keys in one head.
  int tiles;
  int row_panels;

  [[nodiscard]] kernels::Layout in(void* workspace, int index) const {
    const Portion portion = portions[index];
    return {panels.in(workspace), portion, portion.tiles_before(tiles), row_panels};
  }
};

class StoredPlan {
 public:
  StoredPlan(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
             const StoredTiling& tiling);

  [[nodiscard]] const PlannedLayout& layout() const { return layout_; }
  /// The caller has this cleared.
  [[nodiscard]] const Cleared& zeros() const { return zeros_; }
  /// For the dK/dV kernel.
  [[nodiscard]] ScheduleLimits limits_of_keys() const { return limits(0); }

  /// Call within LaunchPlan::in_turns, with a turn for each portion.
  void launch_readers(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceTensor& k,
                      const DeviceTensor& grad_q) const;

 private:
  [[nodiscard]] ScheduleLimits limits(int kernel) const;
  void launch_product(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceTensor& k,
                      const DeviceTensor& grad_q) const;
  void launch_bias_gradient(LaunchPlan& plan, const core::BackwardProblem& problem,
                            const core::OutputBroadcast& gradient) const;

  StoredTiling tiling_;
  PlannedLayout layout_;
  /// A panel, and then the ScheduleStates of two kernels.
  Cleared zeros_;
  Address sums_;
  PlannedSchedule schedule_;
};

}  // namespace foveal::cuda::sm90::stored
