#include "cuda/families/evoformer/family.h"

#include <fmt/format.h>

#include "cuda/families/evoformer/hopper.h"
#include "cuda/families/evoformer/tiling.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/backward/bias_gradients.h"

namespace foveal::cuda::evoformer {
namespace {

namespace kernels = foveal::evoformer;

constexpr KernelTemplate kForward{"foveal_evoformer_forward", "kernels/families/evoformer/forward.cuh",
                                  "evoformer::Forward"};
constexpr KernelTemplate kKeys{"foveal_evoformer_backward_dkdv",
                               "kernels/families/evoformer/backward_dkdv.cuh", "evoformer::BackwardDkDv"};
constexpr KernelTemplate kQueries{"foveal_evoformer_backward_dq",
                                  "kernels/families/evoformer/backward_dq.cuh", "evoformer::BackwardDq"};

/// One launch of a kernel.
struct Launch {
  const KernelTemplate& kernel;
  Owner owner;
  Tiling tiling;
  DType result;
  /// The forward pass's result.
  DType out = result;
  bool bias_gradient = false;
  /// A block takes several groups of sequences, one after another.
  bool ordered_reduction = false;
  /// If not 0, that many blocks share out the rows that Hopper's forward has left.
  int redoing_blocks = 0;

  [[nodiscard]] int groups(const core::Problem& problem) const {
    return ceil_div(problem.sequences.inner_size, tiling.sequences);
  }

  [[nodiscard]] int tiles(const core::Problem& problem) const {
    return ceil_div((owner == Owner::keys ? problem.sequences.keys : problem.sequences.queries).rows,
                    tiling.rows);
  }

  [[nodiscard]] i64 blocks_in_reduction_group(const core::Problem& problem) const {
    const rules::Sequences& sequences = problem.sequences;
    return i64{sequences.batch_size / sequences.inner_size} * problem.query_heads * tiles(problem);
  }
};

KernelConfig config_of(const Launch& launch, const core::Problem& problem, const Operands& operands) {
  const Tiling& tiling = launch.tiling;
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .type("Result", launch.result)
      .type("Out", launch.out)
      .type("PairBias", operands.pair_dtype)
      .flag("kHasPairBias", operands.has_pair_bias)
      .flag("kKeyBiasFirst", operands.key_bias_first)
      .flag("kBiasGradient", launch.bias_gradient)
      .flag("kOrderedReduction", launch.ordered_reduction)
      .flag("kRedoes", launch.redoing_blocks > 0)
      .flag("kOwnsKeys", launch.owner == Owner::keys)
      .number("kWidth", tiling.width)
      .number("kTileRows", tiling.rows)
      .number("kBlockSequences", tiling.sequences)
      .number("kStrips", tiling.strips)
      .number("kWarpSequences", tiling.warp_sequences)
      .number("kChunkColumns", tiling.chunk_columns)
      .number("kStages", tiling.stages)
      .number("kSharedBytes", tiling.shared_bytes);
  return config;
}

/// `make_params(workspace)` need only fill in the members that its own pass has.
template <class MakeParams>
void add(LaunchPlan& plan, const core::Problem& problem, const Operands& operands, const Launch& launch,
         int reduction_groups, MakeParams make_params) {
  const Tiling& tiling = launch.tiling;
  const i64 entries = launch.blocks_in_reduction_group(problem) * reduction_groups;
  const i64 blocks = launch.redoing_blocks > 0 ? lesser<i64>(entries, launch.redoing_blocks) : entries;
  plan.note([=] {
    return fmt::format("{}: tiles of {}{}{} sequences, {} blocks", launch.kernel.entry, launch.tiling.rows,
                       launch.owner == Owner::keys ? " keys in " : " queries in ", launch.tiling.sequences,
                       blocks);
  });
  plan.launch(
      config_of(launch, problem, operands).instantiate(launch.kernel, tiling.threads(), tiling.blocks_per_sm),
      {.blocks = blocks, .threads = tiling.threads(), .shared_bytes = tiling.shared_bytes},
      [=, attention = attention_of(problem), tiles = launch.tiles(problem)](void* workspace) {
        const PackedBiases& biases = operands.biases;
        kernels::Params params = make_params(workspace);
        params.attention = attention;
        params.entries = static_cast<int>(entries);
        params.tiles = tiles;
        params.heads = attention.query_heads;
        params.reduction_groups = reduction_groups;
        params.q = operands.q.in(workspace);
        params.k = operands.k.in(workspace);
        params.v = operands.v.in(workspace);
        params.key_bias = biases.key.in(workspace);
        params.pair_bias = biases.pairs[launch.owner == Owner::keys ? 1 : 0].in(workspace);
        params.pair_sums = biases.pair_sums.in(workspace);
        return params;
      });
}

const char* find_obstacle(const core::Problem& problem) {
  const int queries = problem.sequences.queries.rows;
  const int keys = problem.sequences.keys.rows;
  if (problem.sequences.batch_size == 0 || problem.query_heads == 0 || queries == 0 || keys == 0)
    return "the call is empty";
  if (core::size_of(problem.k.dtype) != 2) return "they take only 16-bit inputs";
  if (greater(problem.head_size, problem.value_size) > 64) return "they take head sizes up to 64";
  if (greater(queries, keys) > kChunkRows) return "their backward has no two-level sums for such lengths";
  return bias_roles(problem) ? nullptr : "the biases are not a key bias and a shared pair bias";
}

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  const BiasRoles roles = bias_roles(problem).value_or(BiasRoles{});
  const core::InputBroadcast& pair_bias = problem.bias[roles.pair];
  const bool on_hopper = hopper::suits_forward(problem, device, roles);
  const Tiling tiling = choose_tiling(problem, device, pair_bias, Kernel::forward);
  const Launch launch{.kernel = kForward,
                      .owner = Owner::queries,
                      .tiling = tiling,
                      .result = problem.out.dtype,
                      .redoing_blocks = on_hopper ? device.sm_count * tiling.blocks_per_sm : 0};
  const Operands operands(plan, problem, roles,
                          on_hopper ? hopper::forward_order() : PackingOrder{{tiling.rows, 0}});
  const StagedOutput out(plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));
  const Address failed =
      on_hopper ? hopper::launch_forward(plan, problem, device, operands, out.target()) : Address{};
  add(plan, problem, operands, launch, launch.groups(problem),
      [failed, out = out.target(), residual = residual_rows(problem), lse = scalar_rows(problem.lse),
       stats = scalar_rows(problem.stats)](void* workspace) {
        return kernels::Params{.out = out.in(workspace),
                               .residual = residual,
                               .lse = lse,
                               .stats = stats,
                               .failed = failed.in<kernels::FailedRows>(workspace)};
      });
  out.deliver(plan);
}

/// Plans what comes before and after launch_kernels(operands, backward).
template <class LaunchKernels>
void plan_around(LaunchPlan& plan, const core::BackwardProblem& problem, BiasRoles roles, PackingOrder order,
                 LaunchKernels launch_kernels) {
  const core::OutputBroadcast& grad_key = problem.grad_bias[roles.key];
  const core::OutputBroadcast& grad_pair = problem.grad_bias[roles.pair];
  const rules::Sequences& sequences = problem.sequences;
  const BiasSums key_layout{.shape = {sequences.batch_size / sequences.inner_size, sequences.inner_size,
                                      problem.query_heads, 1, sequences.keys.rows}};
  if (!grad_pair.given) order.sums = 0;
  const Operands operands(plan, problem, roles, order);
  const BackwardOperands backward{
      {plan, problem}, grad_key.given ? plan.reserve(key_layout.shape.size() * sizeof(float)) : Address{}};
  launch_kernels(operands, backward);
  if (grad_key.given) finish_bias_gradient(plan, grad_key, key_layout, backward.key_sums, DType::float32, {});
  if (grad_pair.given) unpack_pair_gradient(plan, operands.biases, grad_pair);
  backward.tensors.deliver(plan);
}

void plan_backward(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device) {
  const BiasRoles roles = bias_roles(problem).value_or(BiasRoles{});
  if (hopper::suits_backward(problem, device, roles)) {
    plan_around(plan, problem, roles, hopper::backward_order(problem, device, roles),
                [&](const Operands& operands, const BackwardOperands& backward) {
                  hopper::launch_backward(plan, problem, device, operands, backward);
                });
    return;
  }
  const core::InputBroadcast& pair_bias = problem.bias[roles.pair];
  const bool sums_pairs = problem.grad_bias[roles.pair].given;
  const bool repeats = sums_pairs && problem.has(Features::deterministic);
  const Launch keys{kKeys,
                    Owner::keys,
                    choose_tiling(problem, device, pair_bias, Kernel::backward_dkdv),
                    problem.grad_k.dtype,
                    problem.out.dtype,
                    problem.grad_bias[roles.key].given};
  const Launch queries{kQueries,
                       Owner::queries,
                       choose_tiling(problem, device, pair_bias, Kernel::backward_dq),
                       problem.grad_q.dtype,
                       problem.out.dtype,
                       sums_pairs,
                       repeats};
  const int reduction_groups =
      repeats
          ? repeatable_reduction_groups(i64{device.sm_count} * queries.tiling.blocks_per_sm,
                                        queries.blocks_in_reduction_group(problem), queries.groups(problem))
          : queries.groups(problem);
  const auto launch_kernels = [&](const Operands& operands, const BackwardOperands& backward) {
    const PlannedRecords records = reserve_records(plan, problem, kernels::kStepColumns, false);
    const auto make_params = [backward, records](void* workspace) {
      const StagedBackward& tensors = backward.tensors;
      return kernels::Params{.term_sources = tensors.term_sources(workspace),
                             .workspace = {.terms = records.terms.in(workspace)},
                             .grad_q = tensors.grad_q.target().in(workspace),
                             .grad_k = tensors.grad_k.target().in(workspace),
                             .grad_v = tensors.grad_v.target().in(workspace),
                             .key_sums = backward.key_sums.in<float>(workspace)};
    };
    add(plan, problem, operands, queries, reduction_groups, make_params);
    add(plan, problem, operands, keys, keys.groups(problem), make_params);
  };
  plan_around(plan, problem, roles, {{queries.tiling.rows, keys.tiling.rows}, repeats ? reduction_groups : 1},
              launch_kernels);
}

}  // namespace

constexpr Family kFamily{
    .name = "Evoformer",
    .features = Features::two_batch_axes | Features::bias | Features::deterministic,
    .is_for =
        [](const core::Problem& problem) { return has_only(Features::two_batch_axes, problem.features); },
    .obstacle = find_obstacle,
    .forward = plan_forward,
    .backward = plan_backward};

}  // namespace foveal::cuda::evoformer
