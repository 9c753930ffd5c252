// Writes a user's function as a member of a kernel's Config. The text comes from the function's graph alone,
// so nothing that the user wrote reaches the compiler. For score + table[h, j - i] it is, in short:
//
//   struct ScoreFunction {
//     const Captures& captures; int batch; int head;
//     const int v2 = head;                                   what reads no position is worked out once
//     ModifiedScore<1> evaluate(const Pair& at, float score) const {
//       const int v5 = at.distance;
//       const Found<float, int> f6 = look_up<bf16, float, int>(captures, 0, v2, v5);
//       const float v7 = on_scores<Element>(Operation::add, score, f6.value);
//       return {v7, 1, {{f6.element, 1}}};
//     }
//   };
//
// A MaskFunction's `evaluate` takes no score and returns a bool. See kernels/functions/operations.cuh.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace foveal::cuda {

/// If the call has no such function, the member is NoFunction.
std::string_view function_source(const core::Problem& problem, core::Role role);

/// The MaskFunction with three more methods. `of_query` and `of_key` give the values that read only that
/// side, and `bound` turns their ranges into that of the result.
std::string_view classifier_source(const core::Problem& problem);

}  // namespace foveal::cuda
