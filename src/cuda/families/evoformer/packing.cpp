#include "cuda/families/evoformer/packing.h"

#include "cuda/plan/attention.h"
#include "cuda/plan/pass_launch.h"

namespace foveal::cuda::evoformer {
namespace {

namespace kernels = foveal::evoformer;

constexpr KernelTemplate kPack{"foveal_pack_biases", "kernels/families/evoformer/packing.cuh",
                               "evoformer::PackBiases"};
constexpr KernelTemplate kUnpack{"foveal_unpack_pair_gradient", kPack.header,
                                 "evoformer::UnpackPairGradient"};

kernels::Planes planes_of(const core::InputBroadcast& bias) {
  if (!bias.given) return {};
  const rules::BroadcastShape shape = stored_shape(bias);
  return {shape.outer, shape.inner, shape.heads};
}

Planned<kernels::PackedPairs> reserve_pairs(LaunchPlan& plan, kernels::Planes planes, DType dtype, int rows,
                                            int tile_rows, int columns) {
  const kernels::PackedPairs layout{.planes = planes,
                                    .steps = ceil_div(columns, kernels::kStepColumns),
                                    .strips = round_up(rows, tile_rows) / 16};
  return {layout, plan.reserve(layout.count() * 16 * 16 * core::size_of(dtype))};
}

}  // namespace

PackedBiases pack_biases(LaunchPlan& plan, const core::Problem& problem, BiasRoles roles,
                         const PackingOrder& order, const DeviceTensor& q, const DeviceTensor& k) {
  const rules::Sequences& sequences = problem.sequences;
  const core::InputBroadcast& key_bias = problem.bias[roles.key];
  const core::InputBroadcast& pair_bias = problem.bias[roles.pair];
  const int outer = sequences.batch_size / sequences.inner_size;
  const std::array lengths{sequences.queries.rows, sequences.keys.rows};
  const kernels::PackedKeyBias key{.planes = planes_of(key_bias),
                                   .steps = ceil_div(lengths[1], kernels::kStepColumns)};
  PackedBiases packed{.key = {key, plan.reserve(key.count() * sizeof(kernels::KeyBias))},
                      .pairs = {},
                      .pair_sums = {},
                      .tables = {}};
  for (int side = 0; side < 2; ++side) {
    if (!pair_bias.given || order.tile_rows[side] == 0) continue;
    packed.pairs[side] = reserve_pairs(plan, planes_of(pair_bias), pair_bias.dtype, lengths[side],
                                       order.tile_rows[side], lengths[1 - side]);
  }
  if (order.sums > 0) {
    packed.pair_sums = reserve_pairs(plan, {outer, order.sums, problem.query_heads}, DType::float32,
                                     lengths[0], order.tile_rows[0], lengths[1]);
  }
  kernels::PackParams known{.queries = lengths[0],
                            .keys = lengths[1],
                            .key_bias = broadcast_tensor(key_bias),
                            .pair_bias = broadcast_tensor(pair_bias),
                            .packed_key_bias = key,
                            .packed_pairs = {packed.pairs[0].layout, packed.pairs[1].layout},
                            .per_scale = 1 / problem.score.scale};
  if (order.with_hopper_tables) {
    known.summarised = {outer, sequences.inner_size, problem.query_heads};
    packed.tables = {plan.reserve(key.count() * sizeof(kernels::Addends)),
                     plan.reserve(known.packed_pairs[0].count() * sizeof(u32)),
                     plan.reserve(known.summaries() * sizeof(kernels::KeySummary)),
                     plan.reserve(2 * sizeof(int))};
  }

  KernelConfig config;
  config.type("KeyBias", key_bias.dtype).type("PairBias", pair_bias.dtype).type("Element", q.dtype);
  const i64 warps = greater(known.tasks(), packed.pair_sums.layout.count());
  launch_pass(plan, kPack, config, blocks_for(32 * warps), [=](void* workspace) {
    kernels::PackParams params = known;
    params.packed_key_bias = packed.key.in(workspace);
    for (int side = 0; side < 2; ++side) params.packed_pairs[side] = packed.pairs[side].in(workspace);
    params.pair_sums = packed.pair_sums.in(workspace);
    params.tables = packed.tables.in(workspace);
    params.q = q.in(workspace);
    params.k = k.in(workspace);
    return params;
  });
  return packed;
}

void unpack_pair_gradient(LaunchPlan& plan, const PackedBiases& biases,
                          const core::OutputBroadcast& gradient) {
  const Planned<kernels::PackedPairs>& sums = biases.pair_sums;
  const i64 squares =
      i64{gradient.shape.outer} * gradient.shape.heads * sums.layout.steps * sums.layout.squares_in_step();
  launch_pass(plan, kUnpack, KernelConfig().type("Result", gradient.dtype), blocks_for(32 * squares),
              [=](void* workspace) {
                return kernels::UnpackParams{sums.in(workspace), broadcast_tensor(gradient), gradient.shape};
              });
}

}  // namespace foveal::cuda::evoformer
