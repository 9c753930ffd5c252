#include "cuda/sm90/routing.h"

#include "cuda/decode/launch.h"

namespace foveal::cuda::sm90 {
namespace {

constexpr Interval kAnyCount{1, rules::kMaxRows + 1};
/// What the decode kernel's tiles are made for when they may not follow the call's shape: a short draft.
constexpr int kUsualQueries = 4;

/// As opposed to the padded keys of a training batch, which are no longer than its queries.
bool has_cache(const core::Problem& problem) {
  const rules::Layout& queries = problem.sequences.queries;
  const rules::Layout& keys = problem.sequences.keys;
  return problem.pages.given() || (keys.lengths.given() && (queries.packed() || keys.rows > queries.rows));
}

const char* forward_obstacle(const core::Problem& problem) {
  if (core::size_of(problem.k.dtype) != 2) return "it takes only 16-bit keys";
  if (problem.pages.given() && problem.pages.pool_pages == 0) return "the pool is empty";
  if (problem.pages.page_size % 8 != 0) return "the page size is not a multiple of 8";
  if (problem.pages.given() && problem.sequences.keys.starts.given())
    return "starts_k shifts keys within their pages";
  // Other keys are copied. A sequence alone need not look like a cache, yet must get the same kernel.
  if (!has_cache(problem) && !problem.batch_invariant) return nullptr;
  const bool readable = obstacle(device_tensor(problem.k, key_extent(problem), problem.head_size),
                                 Reader::copy_engine) == nullptr &&
                        obstacle(device_tensor(problem.v, key_extent(problem), problem.value_size),
                                 Reader::copy_engine) == nullptr;
  return readable ? nullptr : "it would need a copy of k or v";
}

}  // namespace

Routing route(const core::Problem& problem) {
  const rules::Layout& queries = problem.sequences.queries;
  const char* obstacle = forward_obstacle(problem);
  // Up to here, most rows of the forward kernel's tiles would be empty.
  const int most_of_few = greater(64 / decode::sharing_heads(problem), 16);
  const Routing both{{1, most_of_few + 1}, kUsualQueries, {most_of_few + 1, kAnyCount.end}, obstacle};
  const Routing none_few{.many = kAnyCount, .obstacle = obstacle};

  if (problem.batch_invariant) {
    if (queries.most_rows() <= most_of_few) return {.few = both.few, .expected_queries = kUsualQueries};
    return queries.ragged() ? both : Routing{.many = both.many, .obstacle = obstacle};
  }
  const bool one_each = queries.packed() && queries.rows <= problem.sequences.batch_size;
  const int expected = one_each ? 1 : problem.likely_queries;
  if (expected <= most_of_few &&
      (has_cache(problem) || problem.likely_keys > expected || obstacle != nullptr)) {
    return {.few = kAnyCount, .expected_queries = expected};
  }
  return has_cache(problem) && queries.ragged() ? both : none_few;
}

}  // namespace foveal::cuda::sm90
