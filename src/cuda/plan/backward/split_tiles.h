// Plans the partial sums of key tiles that are split among several blocks, and their merging.
#pragma once

#include "cuda/plan/scheduling.h"
#include "cuda/plan/staging.h"
#include "kernels/backward/workspace.h"

namespace foveal::cuda {

class PlannedKeyGradients {
 public:
  PlannedKeyGradients() = default;
  /// `results` are dK and dV, with width 0 for one that the kernel does not compute. Reserves fp32 room for
  /// every part that the schedule can make of their tiles.
  PlannedKeyGradients(LaunchPlan& plan, const PlannedSchedule& schedule,
                      const std::array<DeviceTensor, 2>& results);

  [[nodiscard]] KeyGradients in(void* workspace) const;

  void merge_parts(LaunchPlan& plan, const rules::Sequences& sequences,
                   const PlannedSchedule& schedule) const;

 private:
  std::array<DeviceTensor, 2> results_{};
  std::array<DeviceTensor, 2> partials_{};
};

}  // namespace foveal::cuda
