#include "cuda/plan/split_tiles.h"

#include "cuda/plan/kernel_config.h"
#include "kernels/passes/params.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kMergeParts{"foveal_merge_parts", "kernels/passes/merge_parts.cuh",
                                     "passes::MergeParts"};

DeviceTensor reserve_parts(LaunchPlan& plan, const PlannedSchedule& schedule, const DeviceTensor& result) {
  const int parts = schedule.most_parts();
  if (parts == 0 || result.width == 0) return {};
  const i64 part_size = i64{schedule.part_rows} * result.width;
  return {.address = plan.reserve(parts * part_size * sizeof(float)),
          .strides = {.row = result.width, .head = part_size, .channel = 1},
          .width = result.width};
}

}  // namespace

SplitResults::SplitResults(LaunchPlan& plan, const PlannedSchedule& schedule, const PlannedResult& out)
    : results_{out},
      parts_{reserve_parts(plan, schedule, out.values)},
      part_stats_(
          plan.reserve(sizeof(PartStats) * schedule.most_parts() * schedule.schedule.numbers.tile_rows)) {}

SplitResults::SplitResults(LaunchPlan& plan, const PlannedSchedule& schedule, const DeviceTensor& first,
                           const DeviceTensor& second)
    : results_{{{first}, {second}}},
      parts_{reserve_parts(plan, schedule, first), reserve_parts(plan, schedule, second)} {}

void SplitResults::merge(LaunchPlan& plan, const PlannedSchedule& schedule,
                         const Attention& attention) const {
  if (schedule.most_parts() == 0) return;
  constexpr int kThreads = passes::kMergingThreads;
  const int tensors = parts_[1].width > 0 ? 2 : 1;
  // All can be resident at once.
  const i64 blocks =
      greater(schedule.most_parts(), kPartsPerBlock * schedule.schedule.splitting.blocks / tensors);
  KernelConfig config;
  config.type("Result", results_[0].values.dtype)
      .flag("kLargestScore", results_[0].largest_score)
      .flag("kChunks", schedule.schedule.splitting.by_chunks);
  plan.launch(config.instantiate(kMergeParts, kThreads, kPartsPerBlock), {blocks * tensors, kThreads},
              [=, *this](void* workspace, int turn) {
                const Schedule placed = schedule.in(workspace, turn);
                return passes::MergePartsParams{.attention = attention,
                                                .state = placed.regular.given() ? nullptr : placed.state,
                                                .part_count = placed.regular.items,
                                                .works = placed.splitting.works,
                                                .tile_rows = placed.numbers.tile_rows,
                                                .owns_keys = placed.owns_keys,
                                                .tensors = tensors,
                                                .parts = {parts(workspace, 0), parts(workspace, 1)},
                                                .results = {whole(workspace, 0), whole(workspace, 1)}};
              });
}

}  // namespace foveal::cuda
