#include "cuda/families/forward_routing.h"
#include "cuda/families/sm90/attention_kernel.h"
#include "cuda/families/sm90/wide/family.h"
#include "cuda/families/sm90/wide/tiling.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/key_indices.h"
#include "cuda/plan/split_tiles.h"
#include "kernels/families/sm90/wide/params.h"

namespace foveal::cuda::sm90::wide {
namespace {

constexpr KernelTemplate kForward{"foveal_wide_forward", "kernels/families/sm90/wide/forward.cuh",
                                  "sm90::wide::Forward"};

KernelConfig forward_config(const AttentionKernel& kernel, const core::ForwardProblem& problem,
                            const WideTiling& tiling) {
  KernelConfig config = kernel.config(problem, problem.out.dtype);
  tiling.describe(config, problem);
  const int all_channels = compiled_size(greater(problem.head_size, problem.value_size));
  config.flag("kSplits", true)
      .flag("kLargestScore", problem.has(Features::largest_score))
      .number("kNarrowChannels", problem.has(Features::fp8_cache) ? all_channels : problem.narrow_size)
      .number("kScaledRun", problem.scaled_run)
      .flag("kExponentScales", problem.mixed_keys.scales.dtype == DType::uint8);
  return config;
}

}  // namespace

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  const bool named = problem.has(Features::key_indices);
  const bool gathers =
      problem.has(Features::key_indices | Features::fp8_cache) || needs_gathering(problem, Reader::tma);
  const bool mixed = problem.has(Features::mixed_keys);
  const int pieces = gathers && !mixed ? piece_bytes(problem) : 16;
  // Only the decode kernel reads a cache element by element.
  if (!named && pieces < (problem.has(Features::fp8_cache) ? 16 : 4))
    return route_forward(plan, problem, device, {});
  const bool in_place = gathers && (!named || pieces == 16);
  const DeviceTensor q = stage_queries(plan, problem, Reader::threads);
  const auto [k, v] = mixed ? std::array{narrow_keys(problem), DeviceTensor{}}
                      : in_place
                          ? keys_and_values(problem)
                          : stage_keys_and_values(plan, problem, gathers ? Reader::threads : Reader::tma);
  const StagedOutput out(plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));
  Findings findings = named ? prepare_indices(plan, problem, device) : Findings{};

  WideTiling tiling = choose_forward_tiling(problem, gathers);
  if (in_place) tiling.piece_bytes = pieces;
  const AttentionKernel kernel(plan, problem, device, tiling, {.splits = can_split_keys(problem)});
  if (problem.values_are_keys()) plan.note([] { return "v is read as part of k"; });
  const PlannedResult result = forward_result(problem, out.target());
  const SplitResults results(plan, kernel.schedule(), result);
  kernel.launch(plan, kForward, forward_config(kernel, problem, tiling), {q, k, v, {}, gathers},
                [=, k = k, v = v, tail = key_tails(problem),
                 scales = scalar_rows(problem.mixed_keys.scales)](void* workspace) {
                  return foveal::sm90::wide::ForwardParams{
                      {.q_rows = q.in(workspace),
                       .k_rows = k.in(workspace),
                       .v_rows = v.in(workspace),
                       .results = results.whole(workspace),
                       .parts = results.parts(workspace)},
                      tail.in(workspace),
                      scales,
                      {findings.state.in<ScheduleState>(workspace), findings.faults.in<int>(workspace)}};
                });
  results.merge(plan, kernel.schedule(), kernel.attention());

  if (!named) findings.state = kernel.schedule().state;
  if (named || problem.sequences.ragged() || problem.pages.given())
    fill_query_padding(plan, problem, findings, out.target(), result.lse, result.stats);
  out.deliver(plan);
}

}  // namespace foveal::cuda::sm90::wide
