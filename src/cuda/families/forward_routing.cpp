#include "cuda/families/forward_routing.h"

#include <algorithm>

#include "cuda/families/decode/family.h"
#include "cuda/plan/channel_slices.h"
#include "cuda/plan/cost.h"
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
  /// For the tile kernel.
  Interval many{};
};

/// TMA takes a page in boxes of whole swizzle patterns.
bool tma_reads_pages(const core::Problem& problem) {
  return problem.pages.page_size % 8 == 0 && problem.pages.pool_pages > 0 &&
         !problem.sequences.keys.starts.given();
}

/// The queries that the decode kernel can multiply with all keys in less time than the tile kernel's further
/// launches take. They make up to 128 rows, or a short draft of a large group of heads.
int queries_within_launches(const core::Problem& problem) {
  constexpr double kMostElements = 8 << 20;
  const double elements = static_cast<double>(problem.head_size + problem.value_size) * problem.key_heads *
                          problem.sequences.batch_size * typical_keys(problem);
  if (!has_cache(problem) || elements > kMostElements) return 0;
  const int heads = sharing_heads(problem);
  const double rows = lesser(128 * kMostElements / greater(elements, 1.0), 512.0);
  return greater(128 / heads, lesser(static_cast<int>(rows) / heads, 2 * kUsualQueries));
}

/// It goes by shapes and never by hints. Whatever lengths the device then finds, each sequence gets a kernel
/// that suits it.
Routing route(const core::ForwardProblem& problem, const ForwardKernel& kernel, bool blocked) {
  const rules::Layout& queries = problem.sequences.queries;
  const Routing none_few{.many = kAnyCount};
  // The decode kernel would read every hidden block.
  const bool wants_tiles = sums_in_chunks(problem) || problem.has(kBlockMasks);
  if (!has_only(problem.features, decode::kFamily.features) || (wants_tiles && !blocked)) return none_few;
  // A tile kernel that cannot pack heads has one row for each query, and needs more of them.
  const int heads = sharing_heads(problem);
  const bool packs = !blocked && packable_heads(problem) == heads;
  // Beyond 32 rows, the decode kernel's products hold it back. That matters less beside a slow tile kernel.
  const int most_of_few = packs ? (kernel.outruns_memory ? 32 : 64) / heads : greater(64 / heads, kWarpRows);
  const auto both = [&](int expected) {
    return Routing{{1, most_of_few + 1}, lesser(expected, most_of_few), {most_of_few + 1, kAnyCount.end}};
  };

  if (problem.has(Features::batch_invariant)) {
    if (queries.most_rows() <= most_of_few) return {.few = both(0).few, .expected_queries = kUsualQueries};
    return queries.ragged() ? both(kUsualQueries) : Routing{.many = both(0).many};
  }
  // A backward must get the forward's scores again, and the two kernels round fp32 differently.
  if (problem.q.dtype == DType::float32 && problem.stats.data != nullptr && !blocked) return none_few;
  const int typical = typical_queries(problem);
  const bool reads_more =
      has_cache(problem) || problem.sequences.keys.most_rows() > queries.most_rows() || blocked;
  const int most_alone = greater(queries_within_launches(problem), most_of_few);
  if (reads_more && queries.most_rows() <= most_alone) return {.few = kAnyCount, .expected_queries = typical};
  if (!has_cache(problem) || !queries.ragged()) return none_few;
  if (typical <= most_of_few) return both(typical);
  // Among prompts, a few decodes do not repay launches of their own.
  return packs && kernel.outruns_memory ? none_few : both(kUsualQueries);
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
  const bool gathers = needs_gathering(problem, kernel.reader);
  const int pieces = gathers ? piece_bytes(problem) : 0;
  // Only the decode kernel reads a cache element by element.
  const bool blocked =
      kernel.launch == nullptr || (gathers && pieces < (problem.has(Features::fp8_cache) ? 16 : 4));
  const Routing routing = route(problem, kernel, blocked);
  const bool gathers_queries = routing.few.size() > 0 || blocked || packable_heads(problem) > 1;
  const Reader reader = gathers_queries ? Reader::threads : kernel.reader;
  const bool keeps_fp8 = kernel.multiplies_fp8 && !blocked && routing.many.size() > 0;
  const DeviceTensor q =
      keeps_fp8 && routing.few.size() == 0 ? DeviceTensor{} : stage_queries(plan, problem, reader);
  const DeviceTensor q_of_tiles = keeps_fp8 ? stage_queries_as_they_are(plan, problem, reader) : q;
  const StagedOutput out(plan, "out", device_tensor(problem.out, query_extent(problem), problem.value_size));

  // The last kernel notes whether sequences overlap.
  Address state{};
  const auto launch_decode = [&](Interval counts, int expected, bool is_last) {
    const bool checks = is_last && problem.sequences.queries.packed();
    state = decode::launch(plan, problem, device, {counts, expected, q, out.target(), checks});
  };
  // It goes first since it needs no planning kernel. The other's then runs beside it.
  if (routing.few.size() > 0) launch_decode(routing.few, routing.expected_queries, routing.many.size() == 0);
  if (blocked && routing.many.size() > 0) {
    if (kernel.launch != nullptr)
      plan.note([] { return "foveal_forward is not used, because it would need a copy of k or v"; });
    launch_decode(routing.many, rules::kMaxRows, true);
  } else if (routing.many.size() > 0) {
    state = kernel.launch(plan, problem, device, {q_of_tiles, out.target(), routing.many.begin, pieces});
  }

  if (needs_filling(problem, !blocked && routing.many.size() > 0)) {
    fill_query_padding(plan, problem, {state}, out.target(), scalar_rows(problem.lse),
                       scalar_rows(problem.stats));
  }
  out.deliver(plan);
}

}  // namespace

bool needs_gathering(const core::ForwardProblem& problem, Reader reader) {
  if (reader != Reader::tma && problem.has(Features::pages | Features::fp8_cache)) return true;
  if (problem.pages.given() && !tma_reads_pages(problem)) return true;
  // Other keys are copied, and so are those of a call that trains, whose bits then do not depend on strides.
  const bool trains = problem.stats.data != nullptr && !problem.pages.given();
  // A sequence alone need not look like a cache, yet must get the same kernel.
  if ((trains || !has_cache(problem)) && !problem.has(Features::batch_invariant | Features::fp8_cache))
    return false;
  return std::ranges::any_of(keys_and_values(problem),
                             [&](const DeviceTensor& tensor) { return obstacle(tensor, reader) != nullptr; });
}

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
