#include "cuda/split_tiles.h"

#include "cuda/support_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kMergeParts{"foveal_merge_parts", "kernels/support/merge_parts.cuh",
                                     "support::MergeParts"};

}  // namespace

DeviceTensor reserve_partial(LaunchPlan& plan, const PlannedSchedule& schedule, const DeviceTensor& result) {
  const int parts = schedule.schedule.survey.most_parts;
  if (parts == 0) return {};
  const i64 part_size = i64{schedule.schedule.tile_rows} * result.width;
  return {.address = plan.reserve(parts * part_size * sizeof(float)),
          .strides = {.row = result.width, .head = part_size, .channel = 1},
          .width = result.width};
}

void merge_parts(LaunchPlan& plan, const rules::Sequences& sequences, const PlannedSchedule& schedule,
                 const std::array<DeviceTensor, 2>& partials, const std::array<DeviceTensor, 2>& results) {
  launch_support(plan, kMergeParts, KernelConfig().type("Result", results[0].dtype),
                 schedule.schedule.survey.most_parts, [=](void* workspace) {
                   return support::MergePartsParams{
                       .sequences = sequences,
                       .schedule = schedule.in(workspace),
                       .partials = {partials[0].in(workspace), partials[1].in(workspace)},
                       .results = {results[0].in(workspace), results[1].in(workspace)}};
                 });
}

}  // namespace foveal::cuda
