// The extension module's functions for quantise.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_quantise(nanobind::module_& module);

}  // namespace foveal::python
