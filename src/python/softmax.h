// The stand-alone softmax in foveal._native.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_softmax(nanobind::module_& module);

}  // namespace foveal::python
