// Which back end serves a call. `make_plan`, declared in plan.h, is the way into it.
#pragma once

#include <string>

#include "core/problem.h"
#include "cuda/device.h"
#include "cuda/launch_plan.h"

namespace foveal::core {

/// Leaves the driver alone, so on a GPU this may still be `automatic`.
Backend choose_backend(Backend requested, Device device);

/// Plans a call on `gpu`, which need not be present.
std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const ForwardProblem& problem, const cuda::DeviceInfo& gpu);
std::unique_ptr<cuda::LaunchPlan> make_gpu_plan(const BackwardProblem& problem, const cuda::DeviceInfo& gpu);

/// For the operations that run on any supported GPU. `name` is an argument that is on `device`.
const cuda::DeviceInfo& usable_gpu(const char* name, Device device);

/// The problem's back end and the reason for it, for people.
std::string describe_backend(const Problem& problem);

}  // namespace foveal::core
