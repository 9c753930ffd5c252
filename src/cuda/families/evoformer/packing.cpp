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

PackedBiases pack_biases(LaunchPlan& plan, const core::Problem& problem, const PackingOrder& order) {
  const rules::Sequences& sequences = problem.sequences;
  const std::array lengths{sequences.queries.rows, sequences.keys.rows};
  const kernels::PackedKeyBias key{.planes = planes_of(order.key_bias),
                                   .steps = ceil_div(lengths[1], kernels::kStepColumns)};
  PackedBiases packed{
      .key = {key, plan.reserve(key.count() * sizeof(kernels::KeyBias))}, .pairs = {}, .pair_sums = {}};
  i64 threads = key.count() * kernels::kStepColumns;
  for (int side = 0; side < 2; ++side) {
    if (!order.pair_bias.given || order.tile_rows[side] == 0) continue;
    const int owner = order.for_hopper ? 0 : side;
    packed.pairs[side] = reserve_pairs(plan, planes_of(order.pair_bias), order.pair_bias.dtype,
                                       lengths[owner], order.tile_rows[side], lengths[1 - owner]);
    threads = greater(threads, 32 * packed.pairs[side].layout.count());
  }
  if (order.sums > 0) {
    packed.pair_sums =
        reserve_pairs(plan, {sequences.batch_size / sequences.inner_size, order.sums, problem.query_heads},
                      DType::float32, lengths[0], order.tile_rows[0], lengths[1]);
    threads = greater(threads, 32 * packed.pair_sums.layout.count());
  }
  if (order.for_hopper) {
    packed.key_terms = plan.reserve(key.count() * sizeof(kernels::KeyTerms));
    packed.claimed = plan.reserve(sizeof(int));
  }

  KernelConfig config;
  config.type("KeyBias", order.key_bias.dtype)
      .type("PairBias", order.pair_bias.dtype)
      .flag("kForHopper", order.for_hopper);
  launch_pass(plan, kPack, config, blocks_for(threads), [=, scale = problem.score.scale](void* workspace) {
    return kernels::PackParams{.queries = lengths[0],
                               .keys = lengths[1],
                               .key_bias = broadcast_tensor(order.key_bias),
                               .pair_bias = broadcast_tensor(order.pair_bias),
                               .packed_key_bias = packed.key.in(workspace),
                               .packed_pairs = {packed.pairs[0].in(workspace), packed.pairs[1].in(workspace)},
                               .pair_sums = packed.pair_sums.in(workspace),
                               .key_terms = packed.key_terms.in<kernels::KeyTerms>(workspace),
                               .per_scale = 1 / scale,
                               .claimed = packed.claimed.in<int>(workspace)};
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
