#include "cuda/families/sm90/wide/family.h"

#include "cuda/families/sm90/family.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/key_indices.h"

namespace foveal::cuda::sm90::wide {
namespace {

/// Named keys have no positions in a tile, so only what needs none applies to them.
constexpr Features kWithNamedKeys =
    Features::key_indices | Features::mixed_keys | Features::batch_invariant |
    (kPackable - (Features::column_mask | Features::query_ranks | kBlockMasks | Features::score_function));

const char* named_keys_obstacle(const core::Problem& problem) {
  if (!has_only(problem.features, kWithNamedKeys))
    return "beside key_indices they take no bias, score_mod, ALiBi or dropout, and no mask but causal and "
           "window";
  if (problem.has(Features::mixed_keys)) {
    const bool in_panels = (problem.narrow_size | problem.scaled_run) % 64 == 0 &&
                           problem.narrow_size > problem.value_size / 2 + 64;
    return in_panels ? mixed_keys_obstacle(problem)
                     : "they need mixed keys to be mostly fp8, in runs of 64 channels";
  }
  // A cache is never copied.
  if (!has_cache(problem) && !problem.has(Features::fp8_cache)) return nullptr;
  return piece_bytes(problem) == 16
             ? nullptr
             : "beside key_indices they need a cache's rows to be runs of 16 aligned bytes";
}

/// Shared memory has no room for a tile of V.
const char* find_backward_obstacle(const core::Problem& problem) {
  return problem.has(Features::key_indices) && !problem.values_are_keys()
             ? "beside key_indices they need v to be a view of k"
             : nullptr;
}

}  // namespace

bool is_wide(const core::Problem& problem) {
  return greater(problem.head_size, problem.value_size) > kMaxHeadSize;
}

const char* find_obstacle(const core::Problem& problem) {
  if (problem.q.dtype == DType::float32) return "heads over 256 need 16-bit inputs on sm90";
  if (problem.has(Features::token_scales)) return "heads over 256 take no scales for each token on sm90";
  // Each warpgroup needs a panel, and holds at most 256 channels of O.
  if (lesser(problem.head_size, problem.value_size) <= 128 || problem.value_size > 512)
    return "beside a head size over 256, sm90 needs the other to be over 128, and v's to be at most 512";
  if (problem.has(Features::key_indices)) return named_keys_obstacle(problem);
  return problem.has(Features::batch_invariant) ? "sm90 has no batch_invariant kernel for heads over 256"
                                                : nullptr;
}

constexpr Family kFamily{.name = "wide",
                         .backend = Backend::sm90,
                         .features = kMaskKinds | kScoreTerms | Features::score_function | Features::ragged |
                                     Features::pages | Features::fp8_cache | Features::fp8_queries |
                                     Features::gqa | Features::two_batch_axes | Features::bias |
                                     Features::sinks | Features::dropout | Features::deterministic |
                                     Features::batch_invariant | Features::key_indices |
                                     Features::mixed_keys | Features::largest_score,
                         .is_for = is_wide,
                         .obstacle = find_obstacle,
                         .backward_obstacle = find_backward_obstacle,
                         .forward = plan_forward,
                         .backward = plan_backward};

}  // namespace foveal::cuda::sm90::wide
