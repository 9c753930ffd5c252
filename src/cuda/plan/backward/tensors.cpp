#include "cuda/plan/backward/tensors.h"

namespace foveal::cuda {
namespace {

DeviceTensor like_out(const core::Problem& problem, const core::InputRows& rows) {
  return device_tensor(rows, query_extent(problem), problem.value_size);
}

}  // namespace

StagedBackward::StagedBackward(LaunchPlan& plan, const core::BackwardProblem& problem)
    : out(stage_input(plan, "out", like_out(problem, problem.out), problem.out.dtype, Reader::threads)),
      residual(residual_rows(problem)),
      grad_out(stage_input(plan, "grad_out", like_out(problem, problem.grad_out), problem.q.dtype,
                           Reader::threads)),
      lse(scalar_rows(problem.lse)),
      stats(scalar_rows(problem.stats)),
      grad_lse(scalar_rows(problem.grad_lse)),
      grad_q(plan, "grad_q", device_tensor(problem.grad_q, query_extent(problem), problem.head_size)),
      grad_k(plan, "grad_k", device_tensor(problem.grad_k, key_extent(problem), problem.head_size)),
      grad_v(plan, "grad_v", device_tensor(problem.grad_v, key_extent(problem), problem.value_size)) {}

void StagedBackward::deliver(LaunchPlan& plan) const {
  for (const StagedOutput* gradient : {&grad_q, &grad_k, &grad_v}) gradient->deliver(plan);
}

PlannedRecords reserve_records(LaunchPlan& plan, const core::Problem& problem, int tile_queries,
                               bool with_grad_q_sums) {
  const rules::Sequences& sequences = problem.sequences;
  const i64 count =
      TileNumbers{tile_queries}.count(sequences.queries, sequences.batch_size) * problem.query_heads;
  check_count(count);
  return {count, plan.reserve(count * query_terms_bytes(tile_queries)),
          with_grad_q_sums ? plan.reserve(count * GradQSums::in_record(problem.head_size) * sizeof(GradQSums))
                           : Address{}};
}

}  // namespace foveal::cuda
