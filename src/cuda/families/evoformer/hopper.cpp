#include "cuda/families/evoformer/hopper.h"

#include <fmt/format.h>

#include "cuda/families/sm90/tensor_map.h"
#include "cuda/plan/attention.h"
#include "kernels/families/sm90/evoformer_params.h"

namespace foveal::cuda::evoformer {
namespace {

using Params = foveal::sm90::EvoformerParams;

constexpr KernelTemplate kForward{"foveal_evoformer_hopper_forward",
                                  "kernels/families/sm90/evoformer_forward.cuh", "sm90::EvoformerForward"};

/// It has no two-level sums; see kernels/tiles/carry.cuh.
constexpr int kMostKeys = 4096;

/// In what one key costs 64 queries on the mma.sync kernel. The numbers are fitted to lengths from 96 to 768.
bool is_faster(const core::Problem& problem, const DeviceInfo& device) {
  const int queries = problem.sequences.queries.rows;
  const int keys = problem.sequences.keys.rows;
  const double heads_per_sm =
      static_cast<double>(problem.sequences.batch_size) * problem.query_heads / device.sm_count;
  constexpr double kFurtherLaunch = 800;
  const double with_wgmma = 0.64 * 2 * ceil_div(queries, Params::kTileQueries) * (round_up(keys, 64) + 210);
  const double without = ceil_div(queries, 64) * (round_up(keys, 32) + 135);
  return (without - with_wgmma) * heads_per_sm > kFurtherLaunch;
}

}  // namespace

bool suits_hopper(const core::ForwardProblem& problem, const DeviceInfo& device,
                  const core::InputBroadcast& pair_bias) {
  const rules::Sequences& sequences = problem.sequences;
  // The key bias is divided by the scale.
  const bool has_usual_scale = problem.score.scale > 0x1p-20F && problem.score.scale < 0x1p20F;
  return device.capability == 90 && problem.backend != Backend::sm80 && problem.q.dtype == DType::bfloat16 &&
         greater(problem.head_size, problem.value_size) <= Params::kChannels && pair_bias.given &&
         has_usual_scale && sequences.inner_size > 1 && sequences.keys.rows <= kMostKeys &&
         (problem.backend == Backend::sm90 || is_faster(problem, device));
}

Address launch_hopper(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                      const std::array<DeviceTensor, 3>& inputs, const PackedBiases& biases, DType pair_dtype,
                      const DeviceTensor& out) {
  const rules::Sequences& sequences = problem.sequences;
  const int tiles = ceil_div(sequences.queries.rows, Params::kTileQueries);
  const int groups = ceil_div(sequences.inner_size, 2);
  const i64 items = i64{sequences.batch_size / sequences.inner_size} * groups * problem.query_heads * tiles;
  check_count(2 * items);
  const Address failed = plan.reserve(2 * items * sizeof(foveal::evoformer::FailedRows));
  plan.note([=] {
    return fmt::format("{}: tiles of {} queries in 2 sequences, {} items", kForward.entry,
                       Params::kTileQueries, items);
  });

  KernelConfig config;
  config.type("Result", problem.out.dtype)
      .type("PairBias", pair_dtype)
      .flag("kStoresLse", problem.lse.data != nullptr || problem.stats.data != nullptr);
  constexpr int kThreads = 3 * 128;
  plan.launch(config.instantiate(kForward, kThreads),
              {.blocks = lesser<i64>(items, device.sm_count),
               .threads = kThreads,
               .shared_bytes = foveal::sm90::kSharedBytes},
              [=, scale = problem.score.scale, heads = problem.query_heads, residual = residual_rows(problem),
               lse = scalar_rows(problem.lse), stats = scalar_rows(problem.stats)](void* workspace) {
                const auto source = [&](int index) {
                  return sm90::tile_source(inputs[index], 64, workspace, 2 * Params::kChannels);
                };
                return Params{
                    .q = source(0),
                    .k = source(1),
                    .v = source(2),
                    .sequences = sequences,
                    .scale = scale,
                    .tiles = tiles,
                    .heads = heads,
                    .groups = groups,
                    .items = static_cast<int>(items),
                    .claimed = biases.claimed.in<int>(workspace),
                    .key_bias = biases.key.in(workspace),
                    .key_terms = biases.key_terms.in<foveal::evoformer::KeyTerms>(workspace),
                    .pair_bias = biases.pairs[1].in(workspace),
                    .results = {.out = out.in(workspace), .residual = residual, .lse = lse, .stats = stats},
                    .failed = failed.in<foveal::evoformer::FailedRows>(workspace)};
              });
  return failed;
}

}  // namespace foveal::cuda::evoformer
