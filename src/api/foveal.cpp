// The public functions. Each checks its arguments, and hands the problem on.
#include "foveal/foveal.h"

#include "api/backends.h"
#include "api/execute.h"
#include "api/explain.h"

namespace foveal {

std::size_t workspace_size(const ForwardTensors& tensors, const Options& options) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  return api::make_plan(problem)->workspace_bytes();
}

std::size_t workspace_size(const BackwardTensors& tensors, const Options& options) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  return api::make_plan(problem)->workspace_bytes();
}

void forward(const ForwardTensors& tensors, const Options& options, const Resources& resources) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  api::execute(problem, *api::make_plan(problem), resources);
}

void backward(const BackwardTensors& tensors, const Options& options, const Resources& resources) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  api::execute(problem, *api::make_plan(problem), resources);
}

std::string explain(const ForwardTensors& tensors, const Options& options) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  return api::explain(problem, *api::make_plan(problem));
}

std::string explain(const BackwardTensors& tensors, const Options& options) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  return api::explain(problem, *api::make_plan(problem));
}

void append_kv(const AppendTensors& tensors, const AppendOptions& options, const Resources& resources) {
  api::execute(core::make_problem(tensors, options), resources);
}

void classify_blocks(const Function& mask, const BlockGrid& grid, const MutableTensorView& classes,
                     const Resources& resources) {
  api::execute(core::make_problem(mask, grid, classes), resources);
}

std::size_t workspace_size(const QuantiseTensors& tensors, const SequenceOptions& sequences) {
  return api::QuantisePlan(core::make_problem(tensors, sequences)).workspace_bytes();
}

void quantise(const QuantiseTensors& tensors, const SequenceOptions& sequences, const Resources& resources) {
  api::QuantisePlan(core::make_problem(tensors, sequences)).execute(resources);
}

void merge(std::span<const MergePart> parts, const MutableTensorView& out, const MutableTensorView& lse,
           const Resources& resources) {
  api::execute(core::make_problem(parts, out, lse), resources);
}

void scaled_masked_softmax(const SoftmaxForwardTensors& tensors, const SoftmaxOptions& options,
                           const Resources& resources) {
  api::execute(core::make_problem(tensors, options), resources);
}

void scaled_masked_softmax_backward(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options,
                                    const Resources& resources) {
  api::execute(core::make_problem(tensors, options), resources);
}

}  // namespace foveal
