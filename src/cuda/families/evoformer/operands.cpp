#include "cuda/families/evoformer/operands.h"

#include "cuda/plan/attention.h"

namespace foveal::cuda::evoformer {
namespace {

DeviceTensor stage(LaunchPlan& plan, const char* name, const core::InputRows& rows,
                   const passes::Extent& extent, int width) {
  return stage_input(plan, name, device_tensor(rows, extent, width), rows.dtype, Reader::threads);
}

}  // namespace

std::optional<BiasRoles> bias_roles(const core::Problem& problem) {
  const int queries = problem.sequences.queries.rows;
  const int keys = problem.sequences.keys.rows;
  for (const BiasRoles roles : {BiasRoles{0, 1}, BiasRoles{1, 0}}) {
    const core::InputBroadcast& key = problem.bias[roles.key];
    const core::InputBroadcast& pair = problem.bias[roles.pair];
    if ((!key.given || (key.shape.queries == 1 && key.shape.keys == keys)) &&
        (!pair.given ||
         (pair.shape.inner == 1 && pair.shape.queries == queries && pair.shape.keys == keys))) {
      return roles;
    }
  }
  return std::nullopt;
}

Operands::Operands(LaunchPlan& plan, const core::Problem& problem, BiasRoles roles, const PackingOrder& order)
    : q(stage(plan, "q", problem.q, query_extent(problem), problem.head_size)),
      k(stage(plan, "k", problem.k, key_extent(problem), problem.head_size)),
      v(stage(plan, "v", problem.v, key_extent(problem), problem.value_size)),
      biases(pack_biases(plan, problem, roles, order, q, k)),
      pair_dtype(problem.bias[roles.pair].given ? problem.bias[roles.pair].dtype : problem.q.dtype),
      has_pair_bias(problem.bias[roles.pair].given),
      key_bias_first(roles.key == 0 || !problem.bias[roles.key].given) {}

}  // namespace foveal::cuda::evoformer
