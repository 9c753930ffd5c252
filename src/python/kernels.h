// Compiling kernels ahead of their first launch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string>

#include "cuda/plan/launch_plan.h"
#include "cuda/runtime/jit.h"
#include "python/tensors.h"

namespace foveal::python {

/// A pair of entry and text for each of the plan's kernels.
inline nb::list list_sources(const cuda::LaunchPlan& plan) {
  nb::list sources;
  for (const cuda::KernelSource& source : plan.sources())
    sources.append(nb::make_tuple(source.entry, source.text));
  return sources;
}

inline void bind_kernels(nb::module_& module) {
  module.def(
      "compile",
      [](const std::string& entry, const std::string& text, int capability) {
        return cuda::compile_cached({entry, text}, capability).log;
      },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("is_cached", [](const std::string& entry, const std::string& text, int capability) {
    return cuda::is_cached({entry, text}, capability);
  });
}

}  // namespace foveal::python
