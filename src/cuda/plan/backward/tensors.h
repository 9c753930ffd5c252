// What every backward pass on a GPU begins with: its staged tensors, and room for the queries' terms.
#pragma once

#include "cuda/plan/staging.h"
#include "kernels/backward/workspace.h"

namespace foveal::cuda {

struct StagedBackward {
  DeviceTensor out;
  Rows residual;
  DeviceTensor grad_out;
  Rows lse;
  Rows stats;
  Rows grad_lse;
  StagedOutput grad_q;
  StagedOutput grad_k;
  StagedOutput grad_v;

  StagedBackward(LaunchPlan& plan, const core::BackwardProblem& problem);

  [[nodiscard]] TermSources term_sources(void* workspace) const {
    return {out.in(workspace), residual, grad_out.in(workspace), lse, stats, grad_lse};
  }

  /// Call once every kernel that writes a gradient is in the plan.
  void deliver(LaunchPlan& plan) const;
};

/// The records of a BackwardWorkspace: one for each head of each query tile.
struct PlannedRecords {
  i64 count = 0;
  Address terms{};
  Address grad_q_sums{};
};

PlannedRecords reserve_records(LaunchPlan& plan, const core::Problem& problem, int tile_queries,
                               bool with_grad_q_sums);

}  // namespace foveal::cuda
