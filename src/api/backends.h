// Which back end serves a call.
#pragma once

#include <memory>
#include <string>

#include "core/problem.h"
#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/device.h"

namespace foveal::api {

/// Asks the problem's back end. Throws if that back end cannot serve it.
std::unique_ptr<core::Plan> make_plan(const core::ForwardProblem& problem);
std::unique_ptr<core::Plan> make_plan(const core::BackwardProblem& problem);

/// Plans a call on `gpu`, which need not be present.
std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const core::ForwardProblem& problem,
                                                const cuda::DeviceInfo& gpu);
std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const core::BackwardProblem& problem,
                                                const cuda::DeviceInfo& gpu);

/// For the operations that run on any supported GPU. `name` is an argument that is on `device`.
const cuda::DeviceInfo& usable_gpu(const char* name, Device device);

/// The problem's back end and the reason for it, for people.
std::string describe_backend(const core::Problem& problem);

}  // namespace foveal::api
