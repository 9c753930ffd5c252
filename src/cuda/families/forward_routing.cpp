#include "cuda/families/forward_routing.h"

#include "cuda/families/decode/family.h"
#include "cuda/plan/channel_slices.h"
#include "cuda/plan/padding.h"

namespace foveal::cuda {
namespace {

constexpr Interval kAnyCount{1, rules::kMaxRows + 1};
/// What the decode kernel's tiles are made for when they may not follow the call's shape: a short draft.
constexpr int kUsualQueries = 4;

/// Sequences go by their number of queries, which only the device may know, so a call can need two launches.
struct Routing {
  /// For the decode kernel, with tiles made for `expected_queries`. Empty if there is no such launch.
  Interval few{};
  int expected_queries = 0;
  /// For the tile kernel, unless that is `blocked`.
  Interval many{};
  bool blocked = false;
};

/// As opposed to the padded keys of a training batch, which are no longer than its queries.
bool has_cache(const core::Problem& problem) {
  const rules::Layout& queries = problem.sequences.queries;
  const rules::Layout& keys = problem.sequences.keys;
  return problem.pages.given() || (keys.lengths.given() && (queries.packed() || keys.rows > queries.rows));
}

/// Whether the tile kernel could read k and v only through a copy, which a cache never gets.
bool would_copy_cache(const core::ForwardProblem& problem, const ForwardKernel& kernel) {
  // Other keys are copied, and so are those of a call that trains, whose bits then do not depend on strides.
  const bool trains = problem.stats.data != nullptr && !problem.pages.given();
  // A sequence alone need not look like a cache, yet must get the same kernel.
  if ((trains || !has_cache(problem)) && !problem.has(Features::batch_invariant)) return false;
  return obstacle(device_tensor(problem.k, key_extent(problem), problem.head_size), kernel.reader) !=
             nullptr ||
         obstacle(device_tensor(problem.v, key_extent(problem), problem.value_size), kernel.reader) !=
             nullptr;
}

/// Beyond 32 rows, the decode kernel's products hold it back. Its worth is then only in sharing keys among
/// heads and in splitting sequences.
bool needs_no_decoding(const core::Problem& problem, const DeviceInfo& device) {
  return problem.likely_queries > 32 && decode::sharing_heads(problem) == 1 && !problem.sequences.ragged() &&
         i64{2} * problem.sequences.batch_size * problem.query_heads >= device.sm_count;
}

Routing route(const core::ForwardProblem& problem, const DeviceInfo& device, const ForwardKernel& kernel) {
  const rules::Layout& queries = problem.sequences.queries;
  if (!has_only(problem.features, decode::kFamily.features)) return {.many = kAnyCount};
  const bool blocked = kernel.launch == nullptr || would_copy_cache(problem, kernel);
  // Up to here, most rows of the tile kernel's tiles would be empty.
  const int most_of_few = greater(64 / decode::sharing_heads(problem), 16);
  const Routing both{{1, most_of_few + 1}, kUsualQueries, {most_of_few + 1, kAnyCount.end}, blocked};
  const Routing none_few{.many = kAnyCount, .blocked = blocked};

  if (problem.has(Features::batch_invariant)) {
    if (queries.most_rows() <= most_of_few) return {.few = both.few, .expected_queries = kUsualQueries};
    return queries.ragged() ? both : Routing{.many = both.many, .blocked = blocked};
  }
  // A backward must get the forward's scores again, and the two kernels round fp32 differently.
  if (problem.q.dtype == DType::float32 && problem.stats.data != nullptr && !blocked) return none_few;
  if (kernel.outruns_memory && !blocked && needs_no_decoding(problem, device)) return none_few;
  const bool one_each = queries.packed() && queries.rows <= problem.sequences.batch_size;
  const int expected = one_each ? 1 : problem.likely_queries;
  if (expected <= most_of_few && (has_cache(problem) || problem.likely_keys > expected || blocked)) {
    return {.few = kAnyCount, .expected_queries = expected};
  }
  return has_cache(problem) && queries.ragged() ? both : none_few;
}

/// Whether some rows may be padding, or may need NaN that no attention kernel writes. The decode kernel finds
/// the faults of its keys' lengths itself, and those of the pages that it reads, which for one query are all.
bool needs_filling(const core::Problem& problem, bool uses_tile_kernel) {
  const rules::Sequences& sequences = problem.sequences;
  if (uses_tile_kernel) return sequences.ragged() || problem.pages.given();
  return sequences.queries.ragged() || (problem.pages.given() && sequences.queries.rows > 1);
}

void plan_slice(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                const ForwardKernel& kernel) {
  const Routing routing = route(problem, device, kernel);
  const bool decodes = routing.few.size() > 0 || routing.blocked;
  const DeviceTensor q = stage_queries(plan, problem, decodes ? Reader::threads : kernel.reader);
  const StagedOutput out(plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));

  // The first kernel notes whether sequences overlap.
  Address state{};
  const auto launch_decode = [&](Interval counts, int expected) {
    const bool checks = !state.in_workspace && problem.sequences.queries.packed();
    const Address noted = decode::launch(plan, problem, device, {counts, expected, q, out.target(), checks});
    if (checks) state = noted;
  };
  if (routing.blocked) {
    if (kernel.launch != nullptr)
      plan.note([] { return "foveal_forward is not used, because it would need a copy of k or v"; });
    launch_decode(routing.many, rules::kMaxRows);
  } else if (routing.many.size() > 0) {
    state = kernel.launch(plan, problem, device, q, out.target(), routing.many.begin);
  }
  if (routing.few.size() > 0) launch_decode(routing.few, routing.expected_queries);

  if (needs_filling(problem, !routing.blocked && routing.many.size() > 0)) {
    fill_query_padding(plan, problem, state, out.target(), scalar_rows(problem.lse),
                       scalar_rows(problem.stats));
  }
  out.deliver(plan);
}

}  // namespace

void route_forward(LaunchPlan& plan, const core::ForwardProblem& problem, const DeviceInfo& device,
                   const ForwardKernel& kernel) {
  if (problem.value_size <= kMostChannels) return plan_slice(plan, problem, device, kernel);
  for_each_slice(problem.value_size, [&](Interval channels) {
    core::ForwardProblem slice = problem;
    slice.value_size = channels.size();
    skip_channels(slice.v, channels.begin);
    skip_channels(slice.out, channels.begin);
    skip_channels(slice.residual, channels.begin);
    plan_slice(plan, slice, device, kernel);
  });
}

}  // namespace foveal::cuda
