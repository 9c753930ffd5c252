#include "cuda/padding.h"

#include "cuda/kernel_config.h"

namespace foveal::cuda {
namespace {

using support::FillPaddingParams;

constexpr KernelTemplate kFillPadding{"foveal_fill_padding", "kernels/support/fill_padding.cuh",
                                      "support::FillPadding"};

template <class MakeParams>
void launch(LaunchPlan& plan, const DeviceTensor& tensor, MakeParams make_params) {
  const i64 blocks = i64{tensor.extent.batch_size} * ceil_div(tensor.extent.rows, FillPaddingParams::kRows);
  plan.launch(KernelConfig().type("Result", tensor.dtype).instantiate(kFillPadding, support::kThreads),
              {.blocks = blocks, .threads = support::kThreads}, make_params);
}

}  // namespace

void fill_query_padding(LaunchPlan& plan, const rules::Sequences& sequences, const DeviceTensor& values,
                        const Rows& lse, const Rows& stats) {
  if (!sequences.queries.ragged()) return;
  launch(plan, values, [=](void* workspace) {
    return FillPaddingParams{.sequences = sequences,
                             .heads = values.extent.heads,
                             .values = {values.in(workspace), {}},
                             .lse = lse,
                             .stats = stats};
  });
}

void fill_key_padding(LaunchPlan& plan, const rules::Sequences& sequences, const DeviceTensor& grad_k,
                      const DeviceTensor& grad_v, const PlannedSchedule& schedule) {
  if (!sequences.keys.ragged()) return;
  launch(plan, grad_k, [=](void* workspace) {
    return FillPaddingParams{.sequences = sequences,
                             .keys = true,
                             .heads = grad_k.extent.heads,
                             .state = schedule.state.in<ScheduleState>(workspace),
                             .values = {grad_k.in(workspace), grad_v.in(workspace)}};
  });
}

}  // namespace foveal::cuda
