// Which back end serves a call. `make_plan`, declared in plan.h, is the way into it.
#pragma once

#include <string>

#include "core/problem.h"
#include "cuda/device.h"

namespace foveal::core {

/// Never `automatic`. Leaves the driver alone, so a GPU of the wrong kind is refused only by `make_plan`.
Backend choose_backend(Backend requested, Device device);

/// Throws if no back end for `device` has a backward for q's `dtype`.
void check_backward_dtype(Device device, DType dtype);

/// For the operations that run on any supported GPU. `name` is an argument that is on `device`.
const cuda::DeviceInfo& usable_gpu(const char* name, Device device);

/// The problem's back end and the reason for it, for people.
std::string describe_backend(const Problem& problem);

}  // namespace foveal::core
