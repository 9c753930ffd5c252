#include "cuda/sm90/attention_kernel.h"

#include "cuda/tune.h"

namespace foveal::cuda::sm90 {

Inputs stage_inputs(LaunchPlan& plan, const core::Problem& problem) {
  const DType dtype = problem.q.dtype;
  return {stage_input(plan, "q", device_tensor(problem.q, query_extent(problem), problem.head_size), dtype),
          stage_input(plan, "k", device_tensor(problem.k, key_extent(problem), problem.head_size), dtype),
          stage_input(plan, "v", device_tensor(problem.v, key_extent(problem), problem.value_size), dtype)};
}

Attention attention_of(const core::Problem& problem) {
  return {.sequences = problem.sequences,
          .band = problem.band,
          .score = problem.score,
          .query_heads = problem.query_heads,
          .group_size = problem.key_heads == 0 ? 1 : problem.group_size()};
}

KernelConfig attention_config(const core::Problem& problem, const Tiling& tiling, DType result) {
  // Folding the scale needs a positive factor that survives multiplication by log2(e) and flushing to zero.
  const bool proportional = problem.score.scale > 1e-30F && problem.score.scale < 1e30F;
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .type("Result", result)
      .type("Mask", "rules::BandMask")
      .type("Score", proportional ? "rules::PositivelyScaledScore" : "rules::ScaledScore")
      .type("Dropout", "rules::NoDropout")
      .number("kHeadSize", compiled_size(problem.head_size))
      .number("kValueSize", compiled_size(problem.value_size))
      .number("kTileQueries", tiling.queries)
      .number("kTileKeys", tiling.keys)
      .number("kOwnedStages", tiling.owned_stages)
      .number("kStreamedStages", tiling.streamed_stages)
      .number("kPrefetch", tune("T_PREFETCH", 0))
      .number("kX", tune("T_X", 0));
  return config;
}

std::string describe(const Tiling& tiling, const PlannedSchedule& schedule) {
  return "tiles of " + std::to_string(tiling.queries) + " queries x " + std::to_string(tiling.keys) + " keys in " +
         std::to_string(tiling.streamed_stages) + " stages, " + std::to_string(schedule.blocks) + " blocks, " +
         schedule.describe();
}

}  // namespace foveal::cuda::sm90
