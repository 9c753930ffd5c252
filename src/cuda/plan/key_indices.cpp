#include "cuda/plan/key_indices.h"

#include "core/text.h"
#include "cuda/plan/pass_launch.h"
#include "cuda/plan/sum_types.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kPrepare{"foveal_prepare_indices", "kernels/passes/prepare_indices.cuh",
                                  "passes::PrepareIndices"};

Cleared cleared_sums(const DeviceTensor& tensor) {
  const auto [batch, inner, rows, heads] = tensor.extent;
  return {tensor.address,
          i64{batch} * rows * heads * tensor.width * static_cast<int>(core::size_of(tensor.dtype))};
}

Findings prepare(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device, bool backward,
                 const Cleared& first = {}, const Cleared& second = {}) {
  const i64 fault_bytes = i64{problem.sequences.batch_size} * int{sizeof(int)};
  const Findings findings{plan.reserve(sizeof(ScheduleState)), plan.reserve(fault_bytes)};
  const i64 blocks = blocks_for(greater(first.pieces(), second.pieces()));
  launch_pass(plan, kPrepare, {}, clamped<i64>(blocks, 1, i64{8} * device.sm_count),
              [=, sequences = problem.sequences](void* workspace) {
                return passes::PrepareIndicesParams{sequences,
                                                    backward,
                                                    findings.state.in<ScheduleState>(workspace),
                                                    {Cleared{findings.faults, fault_bytes}.in(workspace),
                                                     first.in(workspace), second.in(workspace)}};
              });
  return findings;
}

}  // namespace

DeviceTensor narrow_keys(const core::Problem& problem) {
  return device_tensor(problem.mixed_keys.narrow, key_extent(problem), problem.narrow_size);
}

DeviceTensor key_tails(const core::Problem& problem) {
  return device_tensor(problem.mixed_keys.tail, key_extent(problem), problem.head_size - problem.narrow_size);
}

const char* mixed_keys_obstacle(const core::Problem& problem) {
  const bool aligned = misalignment(narrow_keys(problem), Reader::threads) == nullptr &&
                       misalignment(key_tails(problem), Reader::threads) == nullptr;
  return aligned ? nullptr : "each row of the cache must be contiguous and start on 16 bytes";
}

Findings prepare_indices(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  return prepare(plan, problem, device, false);
}

KeySums::KeySums(LaunchPlan& plan, const core::BackwardProblem& problem, const DeviceInfo& device,
                 const StagedBackward& tensors)
    : k_(reserve_like(plan, tensors.grad_k.target(), atomic_sum_dtype(problem))),
      v_(reserve_like(plan, tensors.grad_v.target(), atomic_sum_dtype(problem))),
      findings_(prepare(plan, problem, device, true, cleared_sums(k_), cleared_sums(v_))) {
  if (problem.has(Features::deterministic)) {
    core::refuse(
        "deterministic is set, but on a GPU the backward under key_indices adds up dK and dV in no fixed "
        "order; pass deterministic=False");
  }
}

void KeySums::deliver(LaunchPlan& plan, const StagedBackward& tensors) const {
  copy_rows(plan, k_, tensors.grad_k.target());
  copy_rows(plan, v_, tensors.grad_v.target());
}

}  // namespace foveal::cuda
