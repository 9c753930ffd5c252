// Binds an operation other than attention.
//
// A `Call` is made from a tuple of arguments and the `Tensors` that view them. It has `run(resources)`, and
// `plan(plan, gpu)`, which adds its launches to a cuda::LaunchPlan.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string>

#include "api/execute.h"
#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/device.h"
#include "python/kernels.h"
#include "python/tensors.h"

namespace foveal::python {

template <class Call>
void run_call(const nb::tuple& values, nb::handle to_capsule, std::uintptr_t stream, int threads) {
  Tensors views(to_capsule);
  const Call call(values, views);
  const nb::gil_scoped_release release;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  call.run({.stream = reinterpret_cast<void*>(stream), .threads = threads});
}

/// Entry and text of each kernel that the call would launch on a GPU of that compute capability.
template <class Call>
nb::list call_sources(const nb::tuple& values, nb::handle to_capsule, int capability) {
  Tensors views(to_capsule);
  cuda::LaunchPlan plan(0);
  Call(values, views).plan(plan, cuda::typical_device(capability));
  return list_sources(plan.sources());
}

template <class Call>
void bind_call(nb::module_& module, const std::string& name) {
  module.def(name.c_str(), run_call<Call>);
  module.def((name + "_sources").c_str(), call_sources<Call>);
}

}  // namespace foveal::python
