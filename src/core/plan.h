// What a back end makes of a problem. The size query, `explain` and the call itself all read the same plan.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "core/problem.h"
#include "foveal/foveal.h"

namespace foveal::core {

class Plan {
 public:
  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan() = default;

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  /// Lines of text for people: kernels, tiles, copies, and why.
  [[nodiscard]] virtual std::string describe() const = 0;
  /// Writes every element of every output.
  virtual void run(const Resources& resources) const = 0;
};

/// Asks the problem's back end. Throws if that back end cannot serve it.
std::unique_ptr<Plan> make_plan(const ForwardProblem& problem);
std::unique_ptr<Plan> make_plan(const BackwardProblem& problem);

void check_resources(const Resources& resources, std::size_t needed_bytes);

/// Checks the resources, and the index tensors where that is due, then runs the plan.
void execute(const ForwardProblem& problem, const Plan& plan, const Resources& resources);
void execute(const BackwardProblem& problem, const Plan& plan, const Resources& resources);

/// The plan's description, headed by the back end and why, the shapes and the workspace.
std::string explain(const ForwardProblem& problem, const Plan& plan);
std::string explain(const BackwardProblem& problem, const Plan& plan);

}  // namespace foveal::core
