#include "cuda/ops/quantise.h"

#include "cuda/ops/channels.h"
#include "cuda/plan/kernel_config.h"
#include "kernels/ops/quantise/params.h"
#include "kernels/tiles/tile_numbers.h"

namespace foveal::cuda {
namespace {

using namespace quantising;

constexpr KernelTemplate kFit{"foveal_fit_feedback", "kernels/ops/quantise/fit_feedback.cuh",
                              "quantising::FitFeedback"};
constexpr KernelTemplate kMeasure{"foveal_measure_tiles", "kernels/ops/quantise/measure.cuh",
                                  "quantising::MeasureTiles"};
constexpr KernelTemplate kJoin{"foveal_join_measures", "kernels/ops/quantise/measure.cuh",
                               "quantising::JoinMeasures"};
constexpr KernelTemplate kRound{"foveal_round", "kernels/ops/quantise/round.cuh", "quantising::Round"};

}  // namespace

void plan_quantise(LaunchPlan& plan, const core::QuantiseProblem& problem) {
  const core::QuantiseProblem::Results& results = problem.results;
  const rules::Sequences& sequences = problem.sequences;
  const int head = problem.head_size;
  const int value = problem.value_size;
  const int group = rules::feedback_group(head);
  const int padded_head = round_up(head, group);
  const auto tiles = [&](const rules::Layout& layout, int rows, int heads) {
    const i64 count = TileNumbers{kWarps * rows}.count(layout, sequences.batch_size) * heads;
    check_count(count);
    return count;
  };
  const i64 heads = i64{sequences.batch_size} * problem.key_heads;
  const i64 matrices = heads * (padded_head / group);
  const i64 measured = tiles(sequences.keys, kMeasuredRows, problem.key_heads);
  const i64 of_keys = tiles(sequences.keys, kWarpRows, problem.key_heads);
  const i64 of_queries = tiles(sequences.queries, kWarpRows, problem.query_heads);
  const Address feedback = plan.reserve(matrices * feedback_pieces(group) * sizeof(FeedbackPiece));
  const Address measures = plan.reserve(measured * kWarps * (padded_head + kMagnitudes) * sizeof(float));
  const Address means = plan.reserve(heads * padded_head * sizeof(float));

  const Params params{
      .sequences = sequences,
      .query_heads = problem.query_heads,
      .key_heads = problem.key_heads,
      .group_size = greater(problem.group_size(), 1),
      .centres = problem.centres,
      .q = {kernel_rows(problem.q, head), kernel_rows(results.q, head), kernel_rows(results.q_scale, 1)},
      .k = {kernel_rows(problem.k, head), kernel_rows(results.k, head), kernel_rows(results.k_scale, 1)},
      .v = {kernel_rows(problem.v, value), kernel_rows(results.v, value), kernel_rows(results.v_scale, 1)},
      .shift = kernel_rows(results.shift, 1),
      .key_tiles = static_cast<int>(of_keys)};
  KernelConfig config;
  config.type("Element", problem.q.dtype)
      .number("kGroup", group)
      .number("kHeadSize", padded_head)
      .number("kValueSize", round_up(value, rules::kFeedbackSpan))
      .flag("kVectors", has_vectors(problem.q, head) && has_vectors(problem.k, head) &&
                            has_vectors(problem.v, value) && has_vectors(results.q, head) &&
                            has_vectors(results.k, head) && has_vectors(results.v, value));
  const auto launch = [&](const KernelTemplate& kernel, const Geometry& geometry, int resident_blocks = 1) {
    plan.launch(config.instantiate(kernel, geometry.threads, resident_blocks), geometry,
                [=](void* workspace) {
                  Params own = params;
                  own.feedback = feedback.in<FeedbackPiece>(workspace);
                  own.measures = measures.in<float>(workspace);
                  own.means = means.in<float>(workspace);
                  return own;
                });
  };
  const int resident_blocks = greater(padded_head, value) <= 128 ? 5 : 1;
  launch(kFit, {.blocks = matrices, .threads = fit_threads(group), .shared_bytes = fit_shared_bytes(group)});
  launch(kMeasure, {.blocks = measured, .threads = kThreads});
  launch(kJoin, {.blocks = heads, .threads = round_up(padded_head + kMagnitudes, 32)});
  launch(kRound, {.blocks = 2 * of_keys + of_queries, .threads = kThreads}, resident_blocks);
}

}  // namespace foveal::cuda
