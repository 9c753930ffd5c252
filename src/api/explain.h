// How a call would run, for people.
#pragma once

#include <string>

#include "core/plan.h"

namespace foveal::api {

/// The plan's description, headed by the back end and why, the shapes, the features and the workspace.
std::string explain(const core::ForwardProblem& problem, const core::Plan& plan);
std::string explain(const core::BackwardProblem& problem, const core::Plan& plan);

}  // namespace foveal::api
