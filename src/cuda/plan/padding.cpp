#include "cuda/plan/padding.h"

#include "cuda/plan/pass_launch.h"

namespace foveal::cuda {
namespace {

using passes::FillPaddingParams;

constexpr KernelTemplate kFillPadding{"foveal_fill_padding", "kernels/passes/fill_padding.cuh",
                                      "passes::FillPadding"};

template <class MakeParams>
void launch(LaunchPlan& plan, const DeviceTensor& tensor, int page_checks, MakeParams make_params) {
  const i64 blocks = i64{tensor.extent.batch_size} * ceil_div(tensor.extent.rows, FillPaddingParams::kRows);
  launch_pass(plan, kFillPadding, KernelConfig().type("Result", tensor.dtype),
              blocks == 0 ? 0 : page_checks + blocks, make_params);
}

}  // namespace

void fill_query_padding(LaunchPlan& plan, const core::Problem& problem, Address state,
                        const DeviceTensor& values, const Rows& lse, const Rows& stats) {
  const rules::Sequences& sequences = problem.sequences;
  const int page_checks = FillPaddingParams{.sequences = sequences, .pages = problem.pages}.page_checks();
  launch(plan, values, page_checks,
         [=, sinks = problem.sinks, pages = problem.pages, band = problem.mask.band](void* workspace) {
           return FillPaddingParams{.sequences = sequences,
                                    .heads = values.extent.heads,
                                    .state = state.in<ScheduleState>(workspace),
                                    .values = {values.in(workspace), {}},
                                    .lse = lse,
                                    .stats = stats,
                                    .sinks = sinks,
                                    .pages = pages,
                                    .band = band};
         });
}

void fill_key_padding(LaunchPlan& plan, const core::Problem& problem, Address state,
                      const DeviceTensor& grad_k, const DeviceTensor& grad_v) {
  const rules::Sequences& sequences = problem.sequences;
  launch(plan, grad_k, 0, [=](void* workspace) {
    return FillPaddingParams{.sequences = sequences,
                             .keys = true,
                             .heads = grad_k.extent.heads,
                             .state = state.in<ScheduleState>(workspace),
                             .values = {grad_k.in(workspace), grad_v.in(workspace)}};
  });
}

}  // namespace foveal::cuda
