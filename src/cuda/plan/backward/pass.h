// What comes before and after a back end's own kernels in a backward pass.
#pragma once

#include "cuda/plan/backward/bias_gradients.h"
#include "cuda/plan/backward/captured_gradients.h"
#include "cuda/plan/backward/tensors.h"
#include "cuda/plan/padding.h"
#include "cuda/plan/pass_launch.h"
#include "cuda/plan/scheduling.h"

namespace foveal::cuda {

/// Where a FusedPassState will be.
struct PlannedFusedPasses {
  Address groups{};
  Address claimed{};
  Address postprocessed{};
  int preprocessed_groups = 0;

  [[nodiscard]] FusedPassState in(void* workspace) const {
    return {groups.in<FusedPassState::Group>(workspace), claimed.in<int>(workspace),
            postprocessed.in<int>(workspace), preprocessed_groups};
  }
};

/// Where the arrays of a BackwardWorkspace will be.
struct PlannedWorkspace {
  PlannedRecords records;
  PlannedBiasSums bias_sums;
  PlannedCapturedSums captured_sums;
  Address row_sums{};
  Address partial_row_sums{};
  PlannedFusedPasses fused_passes{};

  [[nodiscard]] BackwardWorkspace in(void* workspace) const {
    return {records.terms.in(workspace),
            records.grad_q_sums.in<GradQSums>(workspace),
            {bias_sums.in(workspace, 0), bias_sums.in(workspace, 1)},
            row_sums.in<float>(workspace),
            partial_row_sums.in<OneRowSums>(workspace),
            fused_passes.in(workspace),
            captured_sums.in(workspace)};
  }
};

/// What the dK/dV kernels add up in the workspace.
struct AtomicSums {
  bool grad_q = false;
  bool grad_bias = true;
};

class BackwardPass {
 public:
  /// `shape` is that of the dK/dV kernels.
  BackwardPass(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
               const TileShape& shape, AtomicSums sums = {});

  [[nodiscard]] const StagedBackward& tensors() const { return tensors_; }
  [[nodiscard]] const PlannedWorkspace& workspace() const { return workspace_; }

  /// Adds the kernel that fills in the records. Given `preprocessed_groups`, it leaves the other groups to
  /// the fused preprocess. It also writes the zeros of `cleared`.
  void preprocess(std::optional<int> preprocessed_groups = std::nullopt, const Cleared& cleared = {});

  /// The members of a kernel's Config that say what it sums along its rows. Only one dQ kernel is `chosen`.
  void describe_row_sums(KernelConfig& config, bool chosen) const;
  /// For that kernel's split tiles: call the first before it is added, and the second after.
  void reserve_row_sums(const PlannedSchedule& schedule);
  void merge_row_sums(const PlannedSchedule& schedule) const;

  /// Their `state` is the ScheduleState of a dK/dV kernel.
  void finish(const Findings& findings) const;

 private:
  void postprocess_dq() const;
  /// That of the sinks, or of a bias that is the same for all keys.
  void sum_row_gradient(const core::OutputBroadcast& gradient, bool of_sinks, Address state) const;

  LaunchPlan& plan_;
  const core::BackwardProblem& problem_;
  int tile_queries_;
  StagedBackward tensors_;
  PlannedWorkspace workspace_;
};

}  // namespace foveal::cuda
