// The extension module's functions for append_kv and merge.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void bind_append_and_merge(nanobind::module_& module);

}  // namespace foveal::python
