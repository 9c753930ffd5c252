#include "cuda/plan/backward/split_tiles.h"

#include "cuda/plan/kernel_config.h"
#include "kernels/passes/params.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kMergeParts{"foveal_merge_parts", "kernels/passes/merge_parts.cuh",
                                     "passes::MergeParts"};

DeviceTensor reserve_partial(LaunchPlan& plan, const PlannedSchedule& schedule, const DeviceTensor& result) {
  const int parts = schedule.most_parts();
  if (parts == 0 || result.width == 0) return {};
  const i64 part_size = i64{schedule.schedule.tile_rows} * result.width;
  return {.address = plan.reserve(parts * part_size * sizeof(float)),
          .strides = {.row = result.width, .head = part_size, .channel = 1},
          .width = result.width};
}

}  // namespace

PlannedKeyGradients::PlannedKeyGradients(LaunchPlan& plan, const PlannedSchedule& schedule,
                                         const std::array<DeviceTensor, 2>& results)
    : results_(results),
      partials_{reserve_partial(plan, schedule, results[0]), reserve_partial(plan, schedule, results[1])} {}

KeyGradients PlannedKeyGradients::in(void* workspace) const {
  return {results_[0].in(workspace), results_[1].in(workspace), partials_[0].in(workspace),
          partials_[1].in(workspace)};
}

void PlannedKeyGradients::merge_parts(LaunchPlan& plan, const rules::Sequences& sequences,
                                      const PlannedSchedule& schedule) const {
  constexpr int kThreads = passes::kMergingThreads;
  plan.launch(KernelConfig().type("Result", results_[0].dtype).instantiate(kMergeParts, kThreads),
              {schedule.most_parts(), kThreads}, [*this, sequences, schedule](void* workspace) {
                const KeyGradients gradients = in(workspace);
                return passes::MergePartsParams{.sequences = sequences,
                                                .schedule = schedule.in(workspace),
                                                .partials = {gradients.partial_k, gradients.partial_v},
                                                .results = {gradients.k, gradients.v}};
              });
}

}  // namespace foveal::cuda
