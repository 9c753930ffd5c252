#include "cuda/plan/functions/classify.h"

#include "core/own_classes.h"
#include "cuda/plan/attention.h"
#include "cuda/plan/functions/source.h"
#include "cuda/plan/pass_launch.h"

namespace foveal::cuda {

void classify_function(LaunchPlan& plan, const core::Problem& problem, const rules::BlockClasses& classes,
                       Address data) {
  constexpr KernelTemplate kClassify{"foveal_classify_function", "kernels/passes/classify_function.cuh",
                                     "passes::ClassifyFunction"};
  // Enough to fill any GPU.
  constexpr i64 kWantedBlocks = 256;
  const rules::Sequences& sequences = problem.sequences;
  // A block of queries may be as long as a sequence can be.
  const int rows_at_once = clamped(rules::kMaxRows / int{classes.grid.queries}, 1, passes::kWarps);
  const i64 row_groups = TileNumbers{rows_at_once * classes.grid.queries}.count(
                             sequences.queries, core::classified_sequences(problem, classes)) *
                         (problem.query_heads / classes.grid.heads_alike);
  const int columns = ceil_div<int>(sequences.keys.most_rows(), classes.grid.keys);
  const auto columns_at_once = static_cast<int>(clamped<i64>(row_groups * columns / kWantedBlocks, 1, 32));
  const int shares = ceil_div(columns, columns_at_once);
  launch_pass(plan, kClassify, KernelConfig().members(classifier_source(problem)), row_groups * shares,
              [=, attention = attention_of(problem)](void* workspace) {
                passes::ClassifyFunctionParams params{attention, rows_at_once, columns_at_once, shares};
                params.attention.mask.block_classes = classes;
                params.attention.mask.block_classes.data = data.in<unsigned char>(workspace);
                return params;
              });
}

}  // namespace foveal::cuda
