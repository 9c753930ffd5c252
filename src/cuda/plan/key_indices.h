// What every family that takes key_indices adds to a plan, around its attention kernel.
#pragma once

#include "cuda/plan/backward/pass.h"
#include "cuda/runtime/device.h"

namespace foveal::cuda {

/// The pieces of mixed keys; see core/problem.h.
DeviceTensor narrow_keys(const core::Problem& problem);
DeviceTensor key_tails(const core::Problem& problem);

/// Why those cannot be read 16 bytes at a time, or null.
const char* mixed_keys_obstacle(const core::Problem& problem);

/// Adds the kernel that comes first in a forward. The attention kernel notes what else is at fault in the
/// result.
Findings prepare_indices(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device);

/// The rows to which a backward adds dK and dV. The constructor adds the kernel that comes first.
class KeySums {
 public:
  KeySums(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
          const StagedBackward& tensors);

  [[nodiscard]] const Findings& findings() const { return findings_; }
  [[nodiscard]] KeyGradients in(void* workspace) const { return {k_.in(workspace), v_.in(workspace)}; }

  /// Adds the kernels that round them into the gradients.
  void deliver(LaunchPlan& plan, const StagedBackward& tensors) const;

 private:
  DeviceTensor k_;
  DeviceTensor v_;
  Findings findings_;
};

}  // namespace foveal::cuda
