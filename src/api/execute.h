// Runs a checked problem on its device.
#pragma once

#include <cstddef>
#include <memory>

#include "core/ops/append.h"
#include "core/ops/merge.h"
#include "core/ops/quantise.h"
#include "core/ops/softmax.h"
#include "core/plan.h"

namespace foveal::api {

/// Each checks the resources, and the index tensors where that is due, before it runs anything.
void execute(const core::ForwardProblem& problem, const core::Plan& plan, const Resources& resources);
void execute(const core::BackwardProblem& problem, const core::Plan& plan, const Resources& resources);
void execute(const core::AppendProblem& problem, const Resources& resources);
void execute(const core::ClassifyProblem& problem, const Resources& resources);
void execute(const core::MergeProblem& problem, const Resources& resources);
void execute(const core::SoftmaxProblem& problem, const Resources& resources);

/// `quantise` is planned before it runs, since its caller provides the workspace.
class QuantisePlan {
 public:
  explicit QuantisePlan(const core::QuantiseProblem& problem);

  [[nodiscard]] const core::QuantiseProblem& problem() const { return problem_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return on_gpu_ ? on_gpu_->workspace_bytes() : 0; }
  void execute(const Resources& resources) const;

 private:
  core::QuantiseProblem problem_;
  std::unique_ptr<core::Plan> on_gpu_;
};

}  // namespace foveal::api
