#include "foveal/foveal.h"

#include "core/plan.h"
#include "core/problem.h"

namespace foveal {

std::size_t workspace_size(const ForwardTensors& tensors, const Options& options) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  return core::make_plan(problem)->workspace_bytes();
}

std::size_t workspace_size(const BackwardTensors& tensors, const Options& options) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  return core::make_plan(problem)->workspace_bytes();
}

void forward(const ForwardTensors& tensors, const Options& options, const Resources& resources) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  core::execute(problem, *core::make_plan(problem), resources);
}

void backward(const BackwardTensors& tensors, const Options& options, const Resources& resources) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  core::execute(problem, *core::make_plan(problem), resources);
}

std::string explain(const ForwardTensors& tensors, const Options& options) {
  const core::ForwardProblem problem = core::make_problem(tensors, options);
  return core::explain(problem, *core::make_plan(problem));
}

std::string explain(const BackwardTensors& tensors, const Options& options) {
  const core::BackwardProblem problem = core::make_problem(tensors, options);
  return core::explain(problem, *core::make_plan(problem));
}

}  // namespace foveal
