#include "cuda/families/decode/family.h"

#include <fmt/format.h>

#include <string>

#include "cuda/families/decode/tiling.h"
#include "cuda/families/forward_routing.h"
#include "cuda/plan/cost.h"
#include "cuda/plan/split_tiles.h"
#include "kernels/families/decode/split_kv.h"

namespace foveal::cuda::decode {
namespace {

namespace kernels = foveal::decode;

constexpr KernelTemplate kDecode{"foveal_decode", "kernels/families/decode/decode.cuh", "decode::Decode"};
constexpr KernelTemplate kMergeSplits{"foveal_merge_splits", "kernels/families/decode/merge_splits.cuh",
                                      "decode::MergeSplits"};

int most_steps(const core::Problem& problem, const Tiling& tiling) {
  return ceil_div(problem.sequences.keys.most_rows(), tiling.keys);
}

/// In a short cache or under a narrow window, splits would even out less than merging them costs.
bool splits_cost_more(const core::Problem& problem, const Tiling& tiling, int workers) {
  constexpr int kStepsOfAMerge = 4;
  const int steps = most_steps(problem, tiling);
  // A single step is never split anyway.
  if (steps <= kStepsOfAMerge) return steps > 1;
  return band_width(problem) <= i64{kStepsOfAMerge} * tiling.keys &&
         problem.sequences.batch_size >= 2 * workers;
}

kernels::SplitKv plan_split_kv(const core::Problem& problem, const DeviceInfo& device, const Task& task,
                               const Tiling& tiling) {
  const int group_size = sharing_heads(problem);
  kernels::SplitKv split_kv{
      .heads = problem.query_heads / group_size, .group_size = group_size, .query_counts = task.query_counts};
  split_kv.workers = greater(device.sm_count * tiling.blocks_per_sm / split_kv.heads, 1);
  split_kv.lone_workers = device.sm_count / split_kv.heads;
  if (problem.has(Features::batch_invariant)) {
    // Sequences with many queries have tiles enough, and their parts would take too much room.
    const int most_parts = task.query_counts.contains(1) ? kernels::kMostInvariantParts : 1;
    const int parts = ceil_div(most_steps(problem, tiling), kernels::kInvariantPartKeys / tiling.keys);
    split_kv.own_parts = clamped(parts, 1, most_parts);
  } else if (splits_cost_more(problem, tiling, split_kv.workers)) {
    split_kv.own_parts = 1;
  }
  return split_kv;
}

/// The partial sums in the workspace; all null if nothing can be split.
struct PlannedPartials {
  Address values{};
  Address stats{};
  int rows = 0;

  [[nodiscard]] kernels::Partials in(void* workspace) const {
    return {values.in<float>(workspace), stats.in<PartStats>(workspace), rows};
  }
};

PlannedPartials reserve_partials(LaunchPlan& plan, const core::Problem& problem,
                                 const kernels::SplitKv& split_kv, const Tiling& tiling) {
  const int most_parts = split_kv.own_parts > 0 ? split_kv.own_parts : split_kv.workers;
  if (lesser(most_parts, most_steps(problem, tiling)) < 2) return {};
  const int most_queries = lesser(problem.sequences.queries.most_rows(), split_kv.query_counts.end - 1);
  const int rows = lesser(most_queries * split_kv.group_size, tiling.rows);
  const i64 count = split_kv.slots(problem.sequences) * split_kv.heads * rows;
  check_count(count);
  return {.values = plan.reserve(count * tiling.value_size * sizeof(float)),
          .stats = plan.reserve(count * sizeof(PartStats)),
          .rows = rows};
}

/// Whether each sequence's queries see all its keys between them, with little to look up, and 32 bits can
/// number the steps.
bool is_plain(const core::Problem& problem, const Tiling& tiling) {
  const rules::Sequences& sequences = problem.sequences;
  const i64 row_tiles =
      ceil_div<i64>(i64{sequences.queries.most_rows()} * sharing_heads(problem), tiling.rows);
  const i64 all_tiles = sequences.batch_size * row_tiles;
  return !sequences.queries.lengths.given() && !sequences.keys.packed() && !sequences.keys.starts.given() &&
         sequences.bottom_right && sequences.inner_size == 1 &&
         sequences.origin.query == sequences.origin.key &&
         problem.mask.band.left == rules::Band::kUnlimited && problem.mask.band.right >= 0 &&
         !problem.mask.columns.given() && all_tiles < (1 << 30) / (most_steps(problem, tiling) + 1);
}

KernelConfig common_config(const core::ForwardProblem& problem, const Tiling& tiling,
                           const kernels::SplitKv& split_kv) {
  const bool plain = is_plain(problem, tiling);
  KernelConfig config;
  config.type("Result", problem.out.dtype)
      .type("Position", plain ? "int" : "i64")
      .flag("kPlainBatch", plain)
      .flag("kByOwnLength", split_kv.own_parts > 0)
      .flag("kLargestScore", problem.has(Features::largest_score))
      .features("kMasks", problem.features & (kMaskKinds - Features::band))
      .number("kValueSize", tiling.value_size)
      .number("kTileRows", tiling.rows)
      .number("kTileKeys", tiling.keys);
  return config;
}

KernelConfig decode_config(const core::ForwardProblem& problem, const Tiling& tiling,
                           const kernels::SplitKv& split_kv, int pieces) {
  KernelConfig config = common_config(problem, tiling, split_kv);
  config.type("Element", problem.element())
      .type("Cached", problem.k.dtype)
      .number("kHeadSize", tiling.head_size)
      .number("kWarps", tiling.warps)
      .number("kStages", tiling.stages)
      .number("kSharedBytes", tiling.shared_bytes)
      .flag("kTokenScales", problem.has(Features::token_scales))
      .flag("kStagesColumns", tiling.stages_columns)
      .number("kPieceBytes", pieces);
  add_score_config(config, problem, {});
  return config;
}

std::string describe(const kernels::SplitKv& split_kv, const Tiling& tiling) {
  return fmt::format(
      "{}: tiles of {} rows ({} for each query) x {} keys, {} blocks, {}", kDecode.entry, tiling.rows,
      int{split_kv.group_size}, tiling.keys, i64{split_kv.workers} * split_kv.heads,
      split_kv.own_parts > 0 ? "keys split by each sequence's own length" : "keys shared out evenly");
}

void plan_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device) {
  route_forward(plan, problem, device, {});
}

}  // namespace

constexpr Family kFamily{
    .name = "decode",
    .features = kMaskKinds | kScoreTerms | Features::score_function | Features::ragged | Features::pages |
                Features::fp8_cache | Features::fp8_queries | Features::token_scales | Features::gqa |
                Features::two_batch_axes | Features::bias | Features::sinks | Features::dropout |
                Features::deterministic | Features::batch_invariant | Features::largest_score,
    .forward = plan_forward};

Address launch(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
               const Task& task) {
  const i64 most_rows = i64{problem.sequences.queries.most_rows()} * sharing_heads(problem);
  if (most_rows == 0 || problem.sequences.batch_size == 0 || problem.query_heads == 0) return {};
  check_count(most_rows);
  const Tiling tiling = choose_tiling(problem, device, i64{task.expected_queries} * sharing_heads(problem));
  const kernels::SplitKv split_kv = plan_split_kv(problem, device, task, tiling);
  const PlannedPartials partials = reserve_partials(plan, problem, split_kv, tiling);
  const Address state = task.checks_overlap ? plan.reserve(sizeof(ScheduleState)) : Address{};
  plan.note([=] { return describe(split_kv, tiling); });

  const int pieces = piece_bytes(problem);
  if (pieces == 0)
    plan.note([] {
      return "slow loader: k or v is read by elements, because its rows are not runs of aligned words";
    });

  const auto params = [=, attention = attention_of(problem), cache = keys_and_values(problem),
                       k_scales = scalar_rows(problem.k_token_scales),
                       v_scales = scalar_rows(problem.v_token_scales),
                       result = forward_result(problem, task.out)](void* workspace) {
    return kernels::Params{.attention = attention,
                           .split_kv = split_kv,
                           .partials = partials.in(workspace),
                           .state = state.in<ScheduleState>(workspace),
                           .q = task.q.in(workspace),
                           .k = cache[0].in(workspace),
                           .v = cache[1].in(workspace),
                           .k_scales = k_scales,
                           .v_scales = v_scales,
                           .results = result.in(workspace)};
  };
  const int threads = 32 * tiling.warps;
  plan.launch(decode_config(problem, tiling, split_kv, pieces).instantiate(kDecode, threads),
              {i64{split_kv.workers} * split_kv.heads, threads, tiling.shared_bytes}, params);
  if (partials.rows == 0) return state;
  const i64 entries = split_kv.own_parts > 0 ? problem.sequences.batch_size : split_kv.workers;
  const int merging_threads = 32 * kernels::merging_warps(tiling.rows, tiling.value_size);
  // So few registers that all merging blocks are resident at once. Small ones fit beside one block that
  // decodes.
  const int resident_blocks = merging_threads > 128 ? 2 : 5;
  plan.launch(
      common_config(problem, tiling, split_kv).instantiate(kMergeSplits, merging_threads, resident_blocks),
      {entries * split_kv.heads, merging_threads}, params);
  return state;
}

}  // namespace foveal::cuda::decode
