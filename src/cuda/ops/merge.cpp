#include "cuda/ops/merge.h"

#include "cuda/ops/channels.h"
#include "cuda/plan/kernel_config.h"
#include "kernels/ops/merge/params.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kMerge{"foveal_merge", "kernels/ops/merge/merge.cuh", "merging::Merge"};

static_assert(merging::kMaxParts == kMaxMergeParts);

}  // namespace

void plan_merge(LaunchPlan& plan, const core::MergeProblem& problem) {
  const int size = problem.head_size;
  merging::Params params{.batch_size = problem.batch_size,
                         .rows = problem.rows,
                         .heads = problem.heads,
                         .result = {kernel_rows(problem.out, size), kernel_rows(problem.lse, 1)}};
  bool vectors = has_vectors(problem.out, size);
  for (int index = 0; index < problem.part_count; ++index) {
    const auto& [out, lse] = problem.parts[index];
    params.parts[index] = {kernel_rows(out, size), kernel_rows(lse, 1)};
    vectors = vectors && has_vectors(out, size);
  }
  const int width = vectors ? kVectorWidth : 1;

  KernelConfig config;
  config.type("Element", problem.parts[0].out.dtype)
      .type("Result", problem.out.dtype)
      .number("kParts", problem.part_count)
      .number("kWidth", width);
  const i64 threads = i64{problem.batch_size} * problem.rows * problem.heads * (size / width);
  plan.launch(config.instantiate(kMerge, merging::kThreads),
              {.blocks = ceil_div<i64>(threads, merging::kThreads), .threads = merging::kThreads},
              [params](void* /*workspace*/) { return params; });
}

}  // namespace foveal::cuda
