#include "cuda/plan/scheduling.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "cuda/plan/cost.h"
#include "cuda/plan/functions/source.h"
#include "cuda/plan/pass_launch.h"
#include "kernels/schedule/chunks.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kCountSteps{"foveal_count_steps", "kernels/passes/count_steps.cuh",
                                     "passes::CountSteps"};
constexpr KernelTemplate kPackFunction{"foveal_pack_function", "kernels/passes/pack_function.cuh",
                                       "passes::PackFunction"};
constexpr KernelTemplate kPlanWork{"foveal_plan_work", "kernels/passes/plan_work.cuh", "passes::PlanWork"};

/// Enough to even out the blocks' finishing times, but few enough that their heads fit in L2 together.
int sorted_items(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  if (!problem.mask.band.limited() && !problem.mask.columns.causal) return 0;
  // A row of Q and dO, and of dQ in fp32, for each head of the group; or a row of K and V.
  const i64 channels = problem.head_size + problem.value_size;
  const i64 row_bytes =
      shape.owner == Owner::keys ? 4 * channels * greater(problem.group_size(), 1) : 2 * channels;
  const i64 fitting = device.usable_l2_bytes() / (row_bytes * shape.owned_rows());
  return static_cast<int>(clamped<i64>(fitting, device.sm_count, 4LL * device.sm_count));
}

/// The tiles of the side that a kernel owns.
struct OwnedTiles {
  const rules::Layout& layout;
  /// Those that are packed into the same tiles count as one.
  int heads;
  TileNumbers numbers;
  /// At most, in one head.
  i64 count;

  OwnedTiles(const core::Problem& problem, const TileShape& shape)
      : layout(shape.owner == Owner::keys ? problem.sequences.keys : problem.sequences.queries),
        heads(shape.owner == Owner::keys ? problem.key_heads : problem.query_heads / shape.packed_heads),
        numbers{shape.owned_rows(), shape.packed_heads},
        count(numbers.count(layout, problem.sequences.batch_size)) {}

  [[nodiscard]] i64 of_all_heads() const { return count * heads; }
};

/// The most parts that one tile could be split into.
i64 parts_of_tile(const core::Problem& problem, const TileShape& shape) {
  if (shape.names_keys)
    return ceil_div(ceil_div(problem.key_indices.count, shape.keys), least_part_limit(false));
  const bool owns_keys = shape.owner == Owner::keys;
  const rules::Band& band = problem.mask.band;
  const i64 rows = (owns_keys ? problem.sequences.queries : problem.sequences.keys).most_rows();
  const i64 reach = greater<i64>(lesser(band.left, rows) + lesser(band.right, rows), 0) + shape.owned_rows();
  const bool two_sided = band.left >= 0 && band.right >= 0;
  const i64 steps = ceil_div<i64>(two_sided ? lesser(rows, reach) : rows, shape.streamed_rows());
  return ceil_div<i64>(steps * (owns_keys ? problem.group_size() : 1), least_part_limit(owns_keys));
}

double load_in_parts(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape,
                     int parts) {
  // The launch that merges the parts takes about as long as starting and ending one. Keys have two results.
  const int overhead = (shape.owner == Owner::keys ? kPartSteps + 1 : kPartSteps) * shape.streamed_rows();
  return busiest_load(problem, device,
                      {shape.owner, shape.owned_rows(), overhead, parts, shape.packed_heads}) +
         (parts > 1 ? overhead : 0);
}

/// Into how many equal parts every tile is best split.
int best_parts(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  const auto load = [&](int parts) { return load_in_parts(problem, device, shape, parts); };
  const i64 room =
      i64{kPartsPerBlock} * device.sm_count / greater<i64>(OwnedTiles(problem, shape).of_all_heads(), 1);
  const auto limit = static_cast<int>(greater<i64>(lesser(parts_of_tile(problem, shape), room), 1));
  return std::ranges::min(std::views::iota(1, limit + 1), {}, load);
}

/// The chunks of the longest sequence that there can be.
int most_chunks(const core::Problem& problem, const TileShape& shape) {
  return Chunks(shape.keys).of_keys({0, problem.sequences.keys.most_rows()}).size();
}

/// Enough to split one tile of each head of the longest sequence, within limits.
i64 room_for_chunks(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  // A tile is split into all of its chunks or not at all, so this is more than kPartsPerBlock.
  constexpr i64 kFewestPerBlock = 8;
  constexpr i64 kMostPerBlock = 20;
  return clamped(i64{most_chunks(problem, shape)} * problem.key_heads, kFewestPerBlock * device.sm_count,
                 kMostPerBlock * device.sm_count);
}

/// For sequences that are all alike: their chunks, or 1 if it is better not to split.
int best_chunks(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  const int chunks = Chunks(shape.keys).of_keys(problem.band_of(problem.sequences[0]).keys_in_use()).size();
  const bool fits =
      chunks * OwnedTiles(problem, shape).of_all_heads() <= room_for_chunks(problem, device, shape);
  const auto load = [&](int parts) { return load_in_parts(problem, device, shape, parts); };
  return chunks > 1 && fits && load(chunks) < load(1) ? chunks : 1;
}

/// Leaves the schedule at the first portion, which is the largest.
void schedule_portions(PlannedSchedule& planned, const core::Problem& problem, const PlannedPortions& given) {
  Schedule& schedule = planned.schedule;
  planned.portions = given.portions;
  planned.state = given.states;
  planned.group_size = problem.group_size();
  schedule.batch_first = given.portions.batch_first;
  schedule.make_regular(problem.sequences, schedule.owns_keys ? given.portions.parts : 1);
  schedule.narrow_to(given.portions[0], planned.group_size);
}

void plan_counting(LaunchPlan& plan, const core::Problem& problem, i64 tile_numbers,
                   PlannedSchedule& planned) {
  Schedule& schedule = planned.schedule;
  TileCounts& counts = schedule.counts;
  counts.heads = problem.heads_alike() < problem.query_heads ? schedule.heads : 1;
  counts.tile_count = static_cast<int>(tile_numbers) * counts.heads;
  planned.counted = plan.reserve(counts.tile_count * sizeof(CountedTile));
}

void launch_planning(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape,
                     const PlannedAttention& attention, const PlannedSchedule& planned,
                     const std::array<Address, 2>& repeats) {
  const auto params = [=](void* workspace) {
    return passes::PlanWorkParams{
        attention.in(workspace),
        planned.in(workspace),
        {repeats[0].in<ScheduleState>(workspace), repeats[1].in<ScheduleState>(workspace)}};
  };
  const int counted = planned.schedule.counts.tile_count;
  if (counted > 0)
    launch_pass(plan, kCountSteps, mask_config(problem, shape), ceil_div(counted, passes::kWarps), params);
  if (shape.packs_function) {
    const int threads = shape.owned_rows() / kWarpRows * 32;
    plan.launch(mask_config(problem, shape)
                    .members(function_source(problem, core::Role::mask))
                    .instantiate(kPackFunction, threads),
                {i64{counted} * passes::kPackingShares, threads}, params);
  }
  const int things = greater(
      problem.sequences.ragged() || planned.entries.in_workspace ? problem.sequences.batch_size : 0, counted);
  const int threads = things == 0                 ? 32
                      : things > passes::kThreads ? passes::kMostPlanningThreads
                                                  : passes::kThreads;
  plan.launch(KernelConfig().instantiate(kPlanWork, passes::kMostPlanningThreads), {1, threads}, params);
}

const char* describe_order(const PlannedSchedule& planned) {
  if (planned.is_repeat) return "run again only if sequences that shared a tile may have spoilt each other";
  if (planned.schedule.shares_tiles) return "tiles listed on the device, and shared by tiny sequences";
  if (planned.schedule.group_steps > 1) return "tiles that share a bias go to one block, to be deterministic";
  if (planned.heavy.in_workspace) return "tiles counted on the device, heavy ones first";
  if (planned.entries.in_workspace) return "tiles listed on the device, longest sequence first";
  return planned.state.in_workspace ? "tiles claimed as blocks come free" : "tiles dealt out";
}

}  // namespace

Schedule PlannedSchedule::in(void* workspace, int portion) const {
  Schedule placed = schedule;
  placed.state = state.in<ScheduleState>(workspace);
  placed.list = {entries.in<int>(workspace), listed.in<ListedSequence>(workspace)};
  placed.splitting.works = works.in<Work>(workspace);
  placed.counts.tiles = counted.in<CountedTile>(workspace);
  placed.counts.heavy = heavy.in<HeavyItem>(workspace);
  if (portions) {
    placed.narrow_to((*portions)[portion], group_size);
    placed.state += portion;
  }
  return placed;
}

std::string PlannedSchedule::describe(std::string_view entry, const TileShape& shape) const {
  const int parts = schedule.regular.parts;
  const std::string rows = shape.packed_heads > 1
                               ? fmt::format("{} rows ({} for each query)", shape.queries, shape.packed_heads)
                               : fmt::format("{} queries", shape.queries);
  const std::string split = parts > 1          ? fmt::format("each tile split in {}, ", parts)
                            : most_parts() > 0 ? "long tiles split, "
                                               : "";
  return fmt::format("{}: tiles of {} x {} keys, {} blocks, {}{}", entry, rows, shape.keys, blocks, split,
                     describe_order(*this));
}

// Leaving the choice to the device costs a launch, even if it splits nothing. In self-attention, a tile with
// many steps comes with as many other tiles, so the shapes tell. But a sparse mask may leave a few keys that
// all queries see, and the longest of a few ragged sequences has tiles of keys with several times the mean's
// steps.
bool may_split(const core::Problem& problem, const DeviceInfo& device, const TileShape& shape) {
  const rules::Sequences& sequences = problem.sequences;
  const bool is_self = !shape.names_keys && sequences.queries.rows == sequences.keys.rows &&
                       sequences.queries.packed() == sequences.keys.packed();
  const bool are_few = OwnedTiles(problem, shape).of_all_heads() < i64{16} * device.sm_count;
  const bool are_uneven = problem.is_sparse() || (sequences.ragged() && are_few);
  if ((sequences.ragged() && !is_self) || (are_uneven && shape.owner == Owner::keys))
    return parts_of_tile(problem, shape) > 1;
  // Unlike sequences even out better than the estimate for their mean says.
  return best_parts(problem, device, shape) > (sequences.ragged() ? 2 : 1);
}

PlannedSchedule plan_schedule(LaunchPlan& plan, const core::Problem& problem, const DeviceInfo& device,
                              const TileShape& shape, const PlannedAttention& attention,
                              const ScheduleLimits& limits) {
  const std::optional<ReductionGroups>& reduction_groups = limits.reduction_groups;
  const rules::Sequences& sequences = problem.sequences;
  const bool owns_keys = shape.owner == Owner::keys;
  const auto [layout, heads, numbers, tile_numbers] = OwnedTiles(problem, shape);
  if (layout.most_rows() == 0 || tile_numbers * heads == 0) return {};

  const ReductionGroups all{sequences.batch_size / sequences.inner_size, sequences.inner_size, heads};
  const ReductionGroups chosen = reduction_groups.value_or(all);
  const bool regular =
      !sequences.ragged() && !sequences.diagonals.given() && !problem.is_sparse() && !reduction_groups;
  const bool splits = limits.splits && !reduction_groups && (regular || may_split(problem, device, shape));
  const bool listed = (sequences.ragged() || (sequences.diagonals.given() && splits)) && !reduction_groups;
  const i64 tiles = listed ? tile_numbers : numbers.of(layout.most_rows());
  const i64 items = tiles * (listed ? heads : chosen.count());
  check_count(greater(items, tile_numbers * heads));

  // Later queries see more keys under a limit on the right; for keys it is the other way round.
  const bool limited_right = problem.mask.band.right <= problem.mask.band.left;
  PlannedSchedule planned{
      .schedule = {.splitting = {.blocks = device.sm_count,
                                 .step_rows = shape.streamed_rows(),
                                 .by_chunks = shape.chunks},
                   .reduction_groups = chosen,
                   .group_steps = ceil_div(all.outer, chosen.outer) * ceil_div(all.inner, chosen.inner) *
                                  ceil_div(all.heads, chosen.heads),
                   .tiles = static_cast<int>(tiles),
                   .heads = heads,
                   .numbers = numbers,
                   .owns_keys = owns_keys,
                   .shares_tiles = limits.shares_tiles,
                   .last_first = limited_right != owns_keys,
                   .batch_first = limits.batch_first,
                   .sorted_items = sorted_items(problem, device, shape),
                   .fewest_rows = limits.fewest_rows},
      .is_repeat = limits.repeats[0].in_workspace};
  Schedule& schedule = planned.schedule;
  const i64 most_rows = i64{layout.most_rows()} * shape.packed_heads;
  planned.part_rows =
      shape.chunks ? static_cast<int>(lesser<i64>(most_rows, numbers.tile_rows)) : numbers.tile_rows;

  if (limits.portions) {
    schedule_portions(planned, problem, *limits.portions);
  } else if (regular) {
    schedule.make_regular(sequences,
                          splits ? (shape.chunks ? best_chunks : best_parts)(problem, device, shape) : 1);
  } else if (splits && shape.chunks) {
    const i64 chunks = most_chunks(problem, shape);
    const i64 room = chunks > 1 ? lesser(chunks * items, room_for_chunks(problem, device, shape)) : 0;
    schedule.splitting.most_parts = static_cast<int>(room);
  } else if (splits) {
    schedule.splitting.most_parts = static_cast<int>(
        lesser<i64>(parts_of_tile(problem, shape) * items, i64{kPartsPerBlock} * device.sm_count));
  }
  const i64 most_items = greater<i64>(items, planned.most_parts());
  planned.blocks = static_cast<int>(lesser<i64>(most_items, device.sm_count));
  planned.works = plan.reserve(planned.most_parts() * sizeof(Work));
  if (limits.portions) return planned;
  // Claiming takes a launch to clear its counter, and could do little for two rounds.
  if (regular && most_items <= 2LL * planned.blocks) return planned;

  planned.state = plan.reserve(sizeof(ScheduleState));
  if (listed) {
    planned.entries = plan.reserve((tiles + planned.most_parts()) * sizeof(int));
    planned.listed = plan.reserve(lesser<i64>(tiles, sequences.batch_size) * sizeof(ListedSequence));
  }
  if (problem.is_sparse()) plan_counting(plan, problem, tile_numbers, planned);
  if (problem.is_sparse() && !reduction_groups)
    planned.heavy = plan.reserve(sizeof(HeavyItem) * TileCounts::kHeavyItemsPerBlock * device.sm_count);
  launch_planning(plan, problem, shape, attention, planned, limits.repeats);
  return planned;
}

}  // namespace foveal::cuda
