#include "cuda/evoformer/backend.h"

#include <string>

#include "cuda/attention.h"
#include "cuda/backward_tensors.h"
#include "cuda/bias_gradients.h"
#include "cuda/evoformer/packing.h"
#include "cuda/evoformer/tiling.h"

namespace foveal::cuda::evoformer {
namespace {

namespace kernels = foveal::evoformer;

constexpr KernelTemplate kForward{"foveal_evoformer_forward", "kernels/evoformer/forward.cuh",
                                  "evoformer::Forward"};
constexpr KernelTemplate kKeys{"foveal_evoformer_backward_keys", "kernels/evoformer/backward_keys.cuh",
                               "evoformer::BackwardKeys"};
constexpr KernelTemplate kQueries{"foveal_evoformer_backward_queries",
                                  "kernels/evoformer/backward_queries.cuh", "evoformer::BackwardQueries"};

bool has_only_biases(const core::Problem& problem) {
  return !problem.sequences.ragged() && !problem.band.limited() && !is_sparse(problem) &&
         problem.score.softcap == 0 && problem.score.alibi == rules::Alibi::none && !problem.sinks.given() &&
         !problem.dropout.given() && !problem.batch_invariant && problem.group_size() == 1;
}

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
  bool chained = false;

  [[nodiscard]] int groups(const core::Problem& problem) const {
    return ceil_div(problem.sequences.inner_size, tiling.sequences);
  }

  [[nodiscard]] int tiles(const core::Problem& problem) const {
    return ceil_div((owner == Owner::keys ? problem.sequences.keys : problem.sequences.queries).rows,
                    tiling.rows);
  }

  [[nodiscard]] i64 blocks_in_chain(const core::Problem& problem) const {
    const rules::Sequences& sequences = problem.sequences;
    return i64{sequences.batch_size / sequences.inner_size} * problem.query_heads * tiles(problem);
  }
};

/// Stages what both passes read, and adds their kernels to a plan.
class Planner {
 public:
  Planner(LaunchPlan& plan, const core::Problem& problem, BiasRoles roles, std::array<int, 2> tile_rows,
          int sums = 0)
      : plan_(plan),
        problem_(problem),
        roles_(roles),
        inputs_{stage("q", problem.q, query_extent(problem), problem.head_size),
                stage("k", problem.k, key_extent(problem), problem.head_size),
                stage("v", problem.v, key_extent(problem), problem.value_size)},
        biases_(pack_biases(plan, problem,
                            {problem.bias[roles.key], problem.bias[roles.pair], tile_rows, sums})) {}

  [[nodiscard]] const PackedBiases& biases() const { return biases_; }

  /// `make_params(workspace)` need only fill in the members that its own pass has.
  template <class MakeParams>
  void add(const Launch& launch, int chains, MakeParams make_params) const {
    const Tiling& tiling = launch.tiling;
    const i64 blocks = launch.blocks_in_chain(problem_) * chains;
    plan_.note([=] {
      return std::string(launch.kernel.entry) + ": tiles of " + std::to_string(launch.tiling.rows) +
             (launch.owner == Owner::keys ? " keys in " : " queries in ") +
             std::to_string(launch.tiling.sequences) + " sequences, " + std::to_string(blocks) + " blocks";
    });
    plan_.launch(config(launch).instantiate(launch.kernel, tiling.threads(), tiling.blocks_in_multiprocessor),
                 {.blocks = blocks, .threads = tiling.threads(), .shared_bytes = tiling.shared_bytes},
                 [=, attention = attention_of(problem_), tiles = launch.tiles(problem_), inputs = inputs_,
                  biases = biases_](void* workspace) {
                   kernels::Params params = make_params(workspace);
                   params.attention = attention;
                   params.tiles = tiles;
                   params.heads = attention.query_heads;
                   params.chains = chains;
                   params.q = inputs[0].in(workspace);
                   params.k = inputs[1].in(workspace);
                   params.v = inputs[2].in(workspace);
                   params.key_bias = biases.key.in(workspace);
                   params.pair_bias = biases.pairs[launch.owner == Owner::keys ? 1 : 0].in(workspace);
                   params.pair_sums = biases.pair_sums.in(workspace);
                   return params;
                 });
  }

 private:
  [[nodiscard]] DeviceTensor stage(const char* name, const core::InputRows& rows,
                                   const support::Extent& extent, int width) const {
    return stage_input(plan_, name, device_tensor(rows, extent, width), rows.dtype, Reader::threads);
  }

  [[nodiscard]] KernelConfig config(const Launch& launch) const {
    const core::InputGrid& pair = problem_.bias[roles_.pair];
    const Tiling& tiling = launch.tiling;
    KernelConfig config;
    config.type("Element", problem_.q.dtype)
        .type("Result", launch.result)
        .type("Out", launch.out)
        .type("PairBias", pair.given ? pair.dtype : problem_.q.dtype)
        .flag("kHasPairBias", pair.given)
        .flag("kKeyBiasFirst", roles_.key == 0 || !problem_.bias[roles_.key].given)
        .flag("kBiasGradient", launch.bias_gradient)
        .flag("kChained", launch.chained)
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

  LaunchPlan& plan_;
  const core::Problem& problem_;
  BiasRoles roles_;
  std::array<DeviceTensor, 3> inputs_;
  PackedBiases biases_;
};

/// Sums repeat if each has one writer. Every chain then has its own, so there are only enough to fill the
/// GPU.
int repeatable_chains(const core::Problem& problem, const Launch& launch, const DeviceInfo& device) {
  const i64 resident = i64{device.multiprocessors} * launch.tiling.blocks_in_multiprocessor;
  return static_cast<int>(
      clamped<i64>(resident / launch.blocks_in_chain(problem), 1, launch.groups(problem)));
}

}  // namespace

std::optional<BiasRoles> bias_roles(const core::Problem& problem) {
  const int queries = problem.sequences.queries.rows;
  const int keys = problem.sequences.keys.rows;
  const bool empty =
      problem.sequences.batch_size == 0 || problem.query_heads == 0 || queries == 0 || keys == 0;
  if (!problem.two_batch_axes || empty || core::size_of(problem.k.dtype) != 2 ||
      greater(problem.head_size, problem.value_size) > 64 || !has_only_biases(problem)) {
    return std::nullopt;
  }
  // Their backward carries no sums.
  if (greater(queries, keys) > kChunkRows) return std::nullopt;
  for (const BiasRoles roles : {BiasRoles{0, 1}, BiasRoles{1, 0}}) {
    const core::InputGrid& key = problem.bias[roles.key];
    const core::InputGrid& pair = problem.bias[roles.pair];
    if ((!key.given || (key.shape.queries == 1 && key.shape.keys == keys)) &&
        (!pair.given ||
         (pair.shape.inner == 1 && pair.shape.queries == queries && pair.shape.keys == keys))) {
      return roles;
    }
  }
  return std::nullopt;
}

std::unique_ptr<LaunchPlan> make_plan(const core::ForwardProblem& problem, BiasRoles roles,
                                      const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  const Launch launch{kForward, Owner::queries,
                      choose_tiling(problem, device, problem.bias[roles.pair], Kernel::forward),
                      problem.out.dtype};
  const Planner planner(*plan, problem, roles, {launch.tiling.rows, 0});
  const StagedOutput out(*plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));
  planner.add(launch, launch.groups(problem),
              [out = out.target(), residual = residual_rows(problem), lse = scalar_rows(problem.lse),
               stats = scalar_rows(problem.stats)](void* workspace) {
                return kernels::Params{
                    .out = out.in(workspace), .residual = residual, .lse = lse, .stats = stats};
              });
  out.deliver(*plan);
  return plan;
}

std::unique_ptr<LaunchPlan> make_plan(const core::BackwardProblem& problem, BiasRoles roles,
                                      const DeviceInfo& device) {
  auto plan = std::make_unique<LaunchPlan>(device.index);
  const core::InputGrid& pair_bias = problem.bias[roles.pair];
  const core::OutputGrid& grad_key = problem.grad_bias[roles.key];
  const core::OutputGrid& grad_pair = problem.grad_bias[roles.pair];
  const Launch keys{kKeys,
                    Owner::keys,
                    choose_tiling(problem, device, pair_bias, Kernel::backward_keys),
                    problem.grad_k.dtype,
                    problem.out.dtype,
                    grad_key.given};
  const bool repeats = grad_pair.given && problem.deterministic;
  const Launch queries{kQueries,
                       Owner::queries,
                       choose_tiling(problem, device, pair_bias, Kernel::backward_queries),
                       problem.grad_q.dtype,
                       problem.out.dtype,
                       grad_pair.given,
                       repeats};
  const int chains = repeats ? repeatable_chains(problem, queries, device) : queries.groups(problem);
  const int pair_sums = repeats ? chains : 1;
  const Planner planner(*plan, problem, roles, {queries.tiling.rows, keys.tiling.rows},
                        grad_pair.given ? pair_sums : 0);

  const StagedBackward tensors(*plan, problem);
  const PlannedRecords records = reserve_records(*plan, problem, kernels::kStepColumns, false);
  const rules::Sequences& sequences = problem.sequences;
  const BiasSums key_layout{.shape = {sequences.batch_size / sequences.inner_size, sequences.inner_size,
                                      problem.query_heads, 1, sequences.keys.rows}};
  const Address key_sums =
      grad_key.given ? plan->reserve(key_layout.shape.size() * sizeof(float)) : Address{};
  const auto make_params = [=](void* workspace) {
    return kernels::Params{.term_sources = tensors.term_sources(workspace),
                           .workspace = {.terms = records.terms.in(workspace)},
                           .grad_q = tensors.grad_q.target().in(workspace),
                           .grad_k = tensors.grad_k.target().in(workspace),
                           .grad_v = tensors.grad_v.target().in(workspace),
                           .key_sums = key_sums.in<float>(workspace)};
  };
  planner.add(queries, chains, make_params);
  planner.add(keys, keys.groups(problem), make_params);
  if (grad_key.given) finish_bias_gradient(*plan, grad_key, key_layout, key_sums, {});
  if (grad_pair.given) unpack_pair_gradient(*plan, planner.biases(), grad_pair);
  tensors.deliver(*plan);
  return plan;
}

}  // namespace foveal::cuda::evoformer
