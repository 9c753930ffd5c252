#include "cuda/backward_tensors.h"

#include <bit>

#include "cuda/attention.h"
#include "cuda/support_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kPrepare{"foveal_prepare_backward", "kernels/support/prepare_backward.cuh",
                                  "support::PrepareBackward"};

DeviceTensor like_out(const core::Problem& problem, const core::InputRows& rows) {
  return device_tensor(rows, query_extent(problem), problem.value_size);
}

}  // namespace

StagedBackward::StagedBackward(LaunchPlan& plan, const core::BackwardProblem& problem)
    : out(stage_input(plan, "out", like_out(problem, problem.out), problem.out.dtype, Reader::threads)),
      grad_out(stage_input(plan, "grad_out", like_out(problem, problem.grad_out), problem.q.dtype,
                           Reader::threads)),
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

PlannedRecords prepare_backward(LaunchPlan& plan, const core::BackwardProblem& problem,
                                const StagedBackward& tensors, int tile_queries, bool with_grad_q_sums) {
  const PlannedRecords records = reserve_records(plan, problem, tile_queries, with_grad_q_sums);
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .type("Out", problem.out.dtype)
      .number("kValueSize", static_cast<int>(std::bit_ceil(greater<u32>(problem.value_size, 32))))
      .number("kTileQueries", tile_queries)
      .number("kGradQSums", GradQSums::in_record(problem.head_size));
  const support::PrepareBackwardParams fixed{.attention = attention_of(problem),
                                             .lse = scalar_rows(problem.lse),
                                             .stats = scalar_rows(problem.stats),
                                             .grad_lse = scalar_rows(problem.grad_lse)};
  launch_support(plan, kPrepare, config, records.count,
                 [fixed, records, out = tensors.out, grad_out = tensors.grad_out](void* workspace) {
                   support::PrepareBackwardParams params = fixed;
                   params.workspace = {records.terms.in(workspace),
                                       records.grad_q_sums.in<GradQSums>(workspace)};
                   params.out = out.in(workspace);
                   params.grad_out = grad_out.in(workspace);
                   return params;
                 });
  return records;
}

}  // namespace foveal::cuda
