#include "cuda/families/forward_routing.h"
#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/family.h"
#include "cuda/families/sm90/forward_tiling.h"
#include "cuda/families/sm90/wide/family.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/split_tiles.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kForward{"foveal_forward", "kernels/families/sm90/forward.cuh", "sm90::Forward"};

const char* find_obstacle(const core::Problem& problem) {
  return problem.q.dtype == DType::float32 ? "they take only 16-bit inputs" : nullptr;
}

Address launch_kernel(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                      const ForwardTask& task, const Inputs& inputs, ScheduleLimits limits) {
  const bool gathers = task.piece_bytes > 0;
  const ForwardTiling tiling = choose_forward_tiling(problem, device, gathers);
  limits.splits &= tiling.splits;
  const AttentionKernel kernel(plan, problem, device, tiling, limits);
  KernelConfig config = kernel.config(problem, problem.out.dtype);
  task.describe_cache(config, problem);
  config.number("kStreamedStages", tiling.streamed_stages)
      .flag("kQueriesInRegisters", tiling.queries_in_registers)
      .flag("kSplits", tiling.splits)
      .flag("kInTurn", tiling.in_turn)
      .flag("kPingPong", tiling.ping_pong)
      .flag("kPreparesEarly", tiling.prepares_early)
      .flag("kSkipsSteps", tiling.skips_steps)
      .flag("kSkipsCells", tiling.skips_cells)
      .flag("kStagesChunks", tiling.stages_chunks)
      .number("kStagedChannels", tiling.staged_channels);
  if (tiling.fp8_products) plan.note([] { return "foveal_forward multiplies in fp8"; });
  const SplitResults results(plan, kernel.schedule(), forward_result(problem, task.out));
  kernel.launch(
      plan, kForward, config, inputs,
      [=, out = task.out, staged = tiling.staged_channels > 0, q_scales = problem.q_scales](void* workspace) {
        foveal::sm90::ForwardParams params{.q_rows = inputs.q.in(workspace),
                                           .k_rows = inputs.k.in(workspace),
                                           .v_rows = inputs.v.in(workspace),
                                           .results = results.whole(workspace),
                                           .parts = results.parts(workspace),
                                           .q_scales = q_scales};
        if (staged) params.out_tiles = tile_source(out, kWarpRows, workspace);
        return params;
      });
  results.merge(plan, kernel.schedule(), kernel.attention());
  return kernel.schedule().state;
}

Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const ForwardTask& task) {
  const Inputs inputs = stage_inputs(plan, problem, task.q, task.piece_bytes > 0);
  const bool shares = can_share_tiles(problem) && is_crowd_of_tiny(problem, device);
  const Address state =
      launch_kernel(plan, problem, device, task, inputs,
                    {.fewest_rows = task.fewest_queries, .splits = !shares, .shares_tiles = shares});
  if (shares)
    launch_kernel(plan, problem, device, task, inputs, {.splits = false, .repeats = {state, state}});
  return state;
}

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  route_forward(plan, problem, device,
                {.reader = Reader::tma,
                 .outruns_memory = true,
                 .multiplies_fp8 = multiplies_fp8(problem),
                 .launch = launch_forward});
}

}  // namespace

constexpr Family kFamily{.name = "sm90",
                         .backend = Backend::sm90,
                         .features = kMaskKinds | kScoreTerms | Features::score_function | Features::ragged |
                                     Features::pages | Features::fp8_cache | Features::fp8_queries |
                                     Features::gqa | Features::two_batch_axes | Features::bias |
                                     Features::sinks | Features::dropout | Features::deterministic |
                                     Features::batch_invariant | Features::largest_score,
                         .is_for = [](const core::Problem& problem) { return !wide::is_wide(problem); },
                         .obstacle = find_obstacle,
                         .forward = plan_forward,
                         .backward = plan_backward};

}  // namespace foveal::cuda::sm90
