// From Python's keyword arguments to the core's options.
#pragma once

#include "core/problem.h"
#include "foveal/foveal.h"
#include "python/tensors.h"

namespace foveal::python {

struct AllOptions : Options {
  core::PrivateOptions private_options{};
};

/// Checks names and types; the core checks values. None stands for an option's default.
AllOptions read_options(const nb::dict& keywords, Tensors& tensors);

}  // namespace foveal::python
