// The CPU back end.
#pragma once

#include <memory>

#include "core/plan.h"
#include "core/problem.h"

namespace foveal::cpu {

/// What this back end applies.
inline constexpr Features kFeatures =
    kMaskKinds | kScoreTerms | Features::ragged | Features::pages | Features::fp8_cache |
    Features::fp8_queries | Features::token_scales | Features::gqa | Features::two_batch_axes |
    Features::bias | Features::sinks | Features::dropout | Features::deterministic |
    Features::batch_invariant | Features::key_indices | Features::mixed_keys | Features::token_blocks |
    Features::score_function | Features::largest_score;

std::unique_ptr<core::Plan> make_plan(const core::ForwardProblem& problem);
std::unique_ptr<core::Plan> make_plan(const core::BackwardProblem& problem);

/// The instruction set in use: "avx512", "avx2" or "baseline".
const char* instruction_set();

}  // namespace foveal::cpu
