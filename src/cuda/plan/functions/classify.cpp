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
  constexpr i64 kWantedBlocks = 512;
  const rules::Sequences& sequences = problem.sequences;
  const i64 rows = TileNumbers{classes.grid.queries}.count(sequences.queries,
                                                           core::classified_sequences(problem, classes)) *
                   (problem.query_heads / classes.grid.heads_alike);
  const i64 most_shares = ceil_div<i64>(sequences.keys.most_rows(), i64{classes.grid.keys} * passes::kWarps);
  const auto shares = static_cast<int>(lesser(ceil_div(kWantedBlocks, greater<i64>(rows, 1)), most_shares));
  launch_pass(plan, kClassify, KernelConfig().members(classifier_source(problem)), rows * shares,
              [=, attention = attention_of(problem)](void* workspace) {
                passes::ClassifyFunctionParams params{attention, shares};
                params.attention.mask.block_classes = classes;
                params.attention.mask.block_classes.data = data.in<unsigned char>(workspace);
                return params;
              });
}

}  // namespace foveal::cuda
