#include "cuda/families/evoformer/hopper.h"

#include <fmt/format.h>

#include "cuda/families/sm90/tensor_map.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/pass_launch.h"
#include "kernels/families/sm90/evoformer/params.h"

namespace foveal::cuda::evoformer::hopper {
namespace {

using foveal::evoformer::kStepColumns;
using foveal::sm90::kWarpgroupRows;
using foveal::sm90::QueryValueTable;
using Params = foveal::sm90::EvoformerParams;

/// A KeySummary has no more bits, and the forward has no two-level sums; see kernels/tiles/carry.cuh.
constexpr int kMostRows = foveal::evoformer::KeySummary::kMostSteps * kStepColumns;

constexpr KernelTemplate kQueryValues{"foveal_evoformer_query_values",
                                      "kernels/families/sm90/evoformer/query_values.cuh",
                                      "sm90::MakeQueryValues"};

/// One of the three kernels.
struct Kernel {
  KernelTemplate source;
  Owner owner;
  /// In a group.
  int sequences;
};

constexpr Kernel kForward{{"foveal_evoformer_hopper_forward", "kernels/families/sm90/evoformer/forward.cuh",
                           "sm90::EvoformerForward"},
                          Owner::queries,
                          2};
/// The more sequences, the fewer additions to the pair bias's gradient. Registers hold no more.
constexpr Kernel kQueries{
    {"foveal_evoformer_hopper_dq", "kernels/families/sm90/evoformer/backward.cuh", "sm90::EvoformerBackward"},
    Owner::queries,
    4};
constexpr Kernel kKeys{
    {"foveal_evoformer_hopper_dkdv", kQueries.source.header, kQueries.source.name}, Owner::keys, 2};

/// Shared memory has no room for a fourth sequence beside a pair bias in fp32.
Kernel query_kernel(DType pair_dtype) {
  Kernel kernel = kQueries;
  if (pair_dtype == DType::float32) kernel.sequences = 3;
  return kernel;
}

/// A kernel's items.
struct Items {
  int tiles;
  int groups;
  /// The items of one group, over all outer entries.
  i64 in_group;

  Items(const core::Problem& problem, const Kernel& kernel) {
    const rules::Sequences& all = problem.sequences;
    tiles = ceil_div((kernel.owner == Owner::keys ? all.keys : all.queries).rows, Params::kTileRows);
    groups = ceil_div(all.inner_size, kernel.sequences);
    in_group = i64{all.batch_size / all.inner_size} * problem.query_heads * tiles;
  }

  [[nodiscard]] i64 count() const { return in_group * groups; }
};

bool is_possible(const core::Problem& problem, const DeviceInfo& device, BiasRoles roles) {
  // The key bias is divided by the scale.
  const bool has_usual_scale = problem.score.scale > 0x1p-20F && problem.score.scale < 0x1p20F;
  return device.capability == 90 && has_usual_scale && problem.backend != Backend::sm80 &&
         greater(problem.head_size, problem.value_size) <= Params::kChannels &&
         problem.bias[roles.pair].given && problem.sequences.inner_size > 1 &&
         greater(problem.sequences.queries.rows, problem.sequences.keys.rows) <= kMostRows;
}

/// In what one key costs 64 queries on the mma.sync kernel. The numbers are fitted to lengths from 96 to 768.
bool forward_is_faster(const core::Problem& problem, const DeviceInfo& device) {
  const int queries = problem.sequences.queries.rows;
  const int keys = problem.sequences.keys.rows;
  const double heads_per_sm =
      static_cast<double>(problem.sequences.batch_size) * problem.query_heads / device.sm_count;
  constexpr double kFurtherLaunch = 800;
  const double with_wgmma = 0.64 * 2 * ceil_div(queries, Params::kTileRows) * (round_up(keys, 64) + 210);
  const double without = ceil_div(queries, 64) * (round_up(keys, 32) + 135);
  return (without - with_wgmma) * heads_per_sm > kFurtherLaunch;
}

foveal::sm90::TileSource source(const DeviceTensor& tensor, int rows, void* workspace) {
  return sm90::tile_source(tensor, rows, workspace, 2 * Params::kChannels);
}

/// make_params(shared, workspace) adds what is the kernel's own. Given `reduction_groups`, a block keeps to
/// one tile of one head, and takes every `reduction_groups`-th group of sequences in order.
template <class MakeParams>
void launch(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device, const Kernel& kernel,
            const PackedBiases& biases, const KernelConfig& config, int reduction_groups,
            MakeParams make_params) {
  const Items items(problem, kernel);
  check_count(2 * items.count());
  const int side = kernel.owner == Owner::keys ? 1 : 0;
  plan.note([=] {
    return fmt::format("{}: tiles of {} {} in {} sequences, {} items", kernel.source.entry, Params::kTileRows,
                       side == 1 ? "keys" : "queries", kernel.sequences, items.count());
  });
  constexpr int kThreads = 3 * 128;
  const i64 blocks =
      reduction_groups > 0 ? i64{reduction_groups} * problem.query_heads * items.tiles : device.sm_count;
  plan.launch(config.instantiate(kernel.source, kThreads),
              {.blocks = lesser(items.count(), blocks),
               .threads = kThreads,
               .shared_bytes = foveal::sm90::kSharedBytes},
              [=, attention = attention_of(problem)](void* workspace) {
                const foveal::evoformer::HopperTables tables = biases.tables.in(workspace);
                const Params shared{.attention = attention,
                                    .tiles = items.tiles,
                                    .heads = attention.query_heads,
                                    .groups = items.groups,
                                    .items = static_cast<int>(items.count()),
                                    .claimed = reduction_groups > 0 ? nullptr : tables.claimed + side,
                                    .key_bias = biases.key.in(workspace),
                                    .pair_bias = biases.pairs[side].in(workspace),
                                    .tables = tables};
                return make_params(shared, workspace);
              });
}

/// Returns where they will be.
Planned<QueryValueTable> make_query_values(LaunchPlan& plan, const core::BackwardProblem& problem,
                                           const PackedBiases& biases, const StagedBackward& tensors) {
  const QueryValueTable table{.heads = problem.query_heads,
                              .steps = ceil_div(problem.sequences.queries.rows, kStepColumns)};
  const i64 count = i64{problem.sequences.batch_size} * table.heads * table.steps;
  const Planned<QueryValueTable> values{table, plan.reserve(count * sizeof(foveal::sm90::QueryValues))};
  constexpr int kStrips = kStepColumns / kWarpRows;
  check_count(kStrips * count);
  KernelConfig config;
  config.type("Element", problem.q.dtype).type("Out", problem.out.dtype);
  launch_pass(
      plan, kQueryValues, config, blocks_for(count * kStrips * 32),
      [=, sequences = problem.sequences, scale = problem.score.scale](void* workspace) {
        return foveal::sm90::QueryValuesParams{
            .sequences = sequences,
            .heads = table.heads,
            .strips = kStrips * table.steps,
            .inner_size = sequences.inner_size,
            .sources = tensors.term_sources(workspace),
            .reads_only_inputs = !tensors.out.address.in_workspace && !tensors.grad_out.address.in_workspace,
            .per_scale = 1 / scale,
            .pair_bias = biases.pairs[0].layout,
            .tables = biases.tables.in(workspace),
            .values = values.in(workspace)};
      });
  return values;
}

}  // namespace

bool suits_forward(const core::ForwardProblem& problem, const DeviceInfo& device, BiasRoles roles) {
  return is_possible(problem, device, roles) && problem.q.dtype == DType::bfloat16 &&
         problem.out.dtype == DType::bfloat16 &&
         (problem.backend == Backend::sm90 || forward_is_faster(problem, device));
}

bool suits_backward(const core::BackwardProblem& problem, const DeviceInfo& device, BiasRoles roles) {
  const bool stores_16_bits =
      problem.grad_q.dtype == problem.q.dtype && problem.grad_k.dtype == problem.q.dtype;
  // The mma.sync kernels can stop halfway through a step.
  const bool fills_steps =
      lesser(problem.sequences.queries.rows, problem.sequences.keys.rows) > kStepColumns / 2;
  return is_possible(problem, device, roles) && stores_16_bits &&
         (problem.backend == Backend::sm90 || fills_steps);
}

PackingOrder forward_order() { return {.tile_rows = {Params::kTileRows, 0}, .with_hopper_tables = true}; }

PackingOrder backward_order(const core::Problem& problem, const DeviceInfo& device, BiasRoles roles) {
  const Items items(problem, query_kernel(problem.bias[roles.pair].dtype));
  const int sets =
      repeatable_reduction_groups(device.sm_count, i64{problem.query_heads} * items.tiles, items.groups);
  return {.tile_rows = {Params::kTileRows, Params::kTileRows},
          .sums = problem.has(Features::deterministic) ? sets : 1,
          .with_hopper_tables = true};
}

Address launch_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                       const Operands& operands, const DeviceTensor& out) {
  using foveal::evoformer::FailedRows;
  const Address failed = plan.reserve(2 * Items(problem, kForward).count() * sizeof(FailedRows));
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .type("PairBias", operands.pair_dtype)
      .flag("kKeyBiasFirst", operands.key_bias_first)
      .flag("kStoresLse", problem.lse.data != nullptr || problem.stats.data != nullptr);
  launch(plan, problem, device, kForward, operands.biases, config, 0,
         [=, residual = residual_rows(problem), lse = scalar_rows(problem.lse),
          stats = scalar_rows(problem.stats)](const Params& shared, void* workspace) {
           return foveal::sm90::EvoformerForwardParams{shared,
                                                       source(operands.q, Params::kTileRows, workspace),
                                                       source(operands.k, kStepColumns, workspace),
                                                       source(operands.v, kStepColumns, workspace),
                                                       source(out, kWarpgroupRows, workspace),
                                                       residual,
                                                       lse,
                                                       stats,
                                                       failed.in<FailedRows>(workspace)};
         });
  return failed;
}

void launch_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                     const Operands& operands, const BackwardOperands& backward) {
  const StagedBackward& tensors = backward.tensors;
  const Planned<QueryValueTable> query_values = make_query_values(plan, problem, operands.biases, tensors);
  const auto& pair_sums = operands.biases.pair_sums;
  for (const Kernel& kernel : {query_kernel(operands.pair_dtype), kKeys}) {
    const bool owns_keys = kernel.owner == Owner::keys;
    const bool sums_bias = (owns_keys ? backward.key_sums : pair_sums.address).in_workspace;
    const bool repeats = sums_bias && !owns_keys && problem.has(Features::deterministic);
    const std::array queries{operands.q, tensors.grad_out};
    const std::array keys{operands.k, operands.v};
    const std::array gradients{(owns_keys ? tensors.grad_k : tensors.grad_q).target(),
                               tensors.grad_v.target()};
    KernelConfig config;
    config.type("Element", problem.q.dtype)
        .type("PairBias", operands.pair_dtype)
        .flag("kKeyBiasFirst", operands.key_bias_first)
        .flag("kOwnsKeys", owns_keys)
        .flag("kBiasGradient", sums_bias)
        .number("kSequences", kernel.sequences);
    launch(plan, problem, device, kernel, operands.biases, config,
           repeats ? pair_sums.layout.planes.inner : 0,
           [=, owned = owns_keys ? keys : queries, streamed = owns_keys ? queries : keys,
            biases = operands.biases](const Params& shared, void* workspace) {
             foveal::sm90::EvoformerBackwardParams params{shared};
             for (int i = 0; i < 2; ++i) {
               params.owned[i] = source(owned[i], Params::kTileRows, workspace);
               params.streamed[i] = source(streamed[i], kStepColumns, workspace);
               params.gradients[i] = source(gradients[i], kWarpgroupRows, workspace);
             }
             params.query_values = query_values.in(workspace);
             params.key_sums = backward.key_sums.in<float>(workspace);
             params.pair_sums = biases.pair_sums.in(workspace);
             return params;
           });
  }
}

}  // namespace foveal::cuda::evoformer::hopper
