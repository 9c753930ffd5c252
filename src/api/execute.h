// Runs a checked problem on its device.
#pragma once

#include <cstddef>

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
void execute(const core::QuantiseProblem& problem, const Resources& resources);
void execute(const core::SoftmaxProblem& problem, const Resources& resources);

std::size_t workspace_bytes(const core::QuantiseProblem& problem);

}  // namespace foveal::api
