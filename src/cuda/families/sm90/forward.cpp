#include "cuda/families/forward_routing.h"
#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/family.h"
#include "cuda/families/sm90/forward_tiling.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr KernelTemplate kForward{"foveal_forward", "kernels/families/sm90/forward.cuh", "sm90::Forward"};

const char* find_obstacle(const core::Problem& problem) {
  if (problem.q.dtype == DType::float32) return "they take only 16-bit inputs";
  if (!problem.has(Features::pages)) return nullptr;
  if (problem.pages.pool_pages == 0) return "the pool is empty";
  if (problem.pages.page_size % 8 != 0) return "the page size is not a multiple of 8";
  return problem.sequences.keys.starts.given() ? "starts_k shifts keys within their pages" : nullptr;
}

Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const DeviceTensor& q, const DeviceTensor& out, int fewest_queries) {
  const Inputs inputs = stage_inputs(plan, problem, q);
  const ForwardTiling tiling = choose_forward_tiling(problem, device);
  const AttentionKernel kernel(plan, problem, device, tiling, {.fewest_rows = fewest_queries});
  KernelConfig config = kernel.config(problem, problem.out.dtype);
  config.number("kStreamedStages", tiling.streamed_stages)
      .flag("kQueriesInRegisters", tiling.queries_in_registers)
      .flag("kPingPong", tiling.ping_pong)
      .flag("kSkipsSteps", tiling.skips_steps)
      .flag("kStagesResult", tiling.stages_result);
  kernel.launch(plan, kForward, config, inputs,
                [out, staged = tiling.stages_result, residual = residual_rows(problem),
                 lse = scalar_rows(problem.lse), stats = scalar_rows(problem.stats)](void* workspace) {
                  foveal::sm90::ForwardParams params{
                      .out = out.in(workspace), .residual = residual, .lse = lse, .stats = stats};
                  if (staged) params.out_tiles = tile_source(out, kWarpRows, workspace);
                  return params;
                });
  return kernel.schedule().state;
}

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  route_forward(plan, problem, device,
                {.reader = Reader::tma, .outruns_memory = true, .launch = launch_forward});
}

}  // namespace

constexpr Family kFamily{.name = "sm90",
                         .backend = Backend::sm90,
                         .features = kMaskKinds | kScoreTerms | Features::ragged | Features::pages |
                                     Features::gqa | Features::two_batch_axes | Features::bias |
                                     Features::sinks | Features::dropout | Features::deterministic |
                                     Features::batch_invariant,
                         .obstacle = find_obstacle,
                         .forward = plan_forward,
                         .backward = plan_backward};

}  // namespace foveal::cuda::sm90
