// One checked description of a call to quantise.
#pragma once

#include "core/problem.h"
#include "foveal/quantise.h"

namespace foveal::core {

/// Of a Problem it has the sizes, the sequences, and q, k and v.
struct QuantiseProblem : Problem {
  struct Results {
    OutputRows q{};
    OutputRows k{};
    OutputRows v{};
    OutputRows q_scale{};
    OutputRows k_scale{};
    OutputRows v_scale{};
    OutputRows shift{};
  };

  Results results{};
  bool centres = false;
};

/// Checks shapes, dtypes and devices. Reads no tensor's contents.
QuantiseProblem make_problem(const QuantiseTensors& tensors, const SequenceOptions& sequences);

}  // namespace foveal::core
