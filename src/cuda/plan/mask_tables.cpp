#include "cuda/plan/mask_tables.h"

#include <algorithm>

#include "core/own_classes.h"
#include "cuda/plan/functions/classify.h"
#include "cuda/plan/pass_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kSummariseColumns{"foveal_summarise_columns", "kernels/passes/summarise_columns.cuh",
                                           "passes::SummariseColumns"};
constexpr KernelTemplate kClassifyDense{"foveal_classify_dense", "kernels/passes/classify_dense.cuh",
                                        "passes::ClassifyDense"};

i64 packed_tile_bytes(const TileShape& shape) { return i64{shape.owned_rows()} * 4 * int{sizeof(u32)}; }

}  // namespace

PlannedAttention::PlannedAttention(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape)
    : attention_(attention_of(problem)) {
  attention_.packed_heads = shape.packed_heads;
  if (problem.mask.columns.given()) summarise_columns(plan, shape);
  if (problem.dense_mask().given) classify_dense(plan, problem, shape);
  if (problem.has(Features::block_lists)) lists_ = list_tiles(plan, problem, shape);
  classify_own_blocks(plan, problem, shape);
  if (shape.packs_function) reserve_function_steps(plan, problem, shape);
}

Attention PlannedAttention::in(void* workspace) const {
  Attention attention = attention_;
  attention.mask_tables.hidden = hidden_.in<rules::HiddenQueries>(workspace);
  attention.mask_tables.bounds = bounds_.in<rules::ColumnBounds>(workspace);
  attention.mask_tables.classes.data = classes_.in(workspace);
  attention.mask_tables.visible_slots = visible_slots_.in<u32>(workspace);
  attention.mask_tables.function_steps.slots = function_slots_.in<u32>(workspace);
  attention.mask_tables.lists = lists_.in(workspace);
  attention.mask.block_classes.data = block_classes_.in<unsigned char>(workspace);
  return attention;
}

void PlannedAttention::summarise_columns(LaunchPlan& plan, const TileShape& shape) {
  const rules::ColumnMask& mask = attention_.mask.columns;
  const i64 entries = i64{mask.batches} * mask.heads;
  const i64 tiles = entries * ceil_div(mask.keys, shape.keys);
  hidden_ = plan.reserve(entries * mask.keys * sizeof(rules::HiddenQueries));
  bounds_ = plan.reserve(tiles * sizeof(rules::ColumnBounds));
  launch_pass(plan, kSummariseColumns, {}, ceil_div<i64>(tiles, passes::kWarps),
              [*this, shape](void* workspace) {
                const Attention attention = in(workspace);
                return passes::SummariseColumnsParams{attention.mask.columns, attention.sequences.origin,
                                                      shape.keys, attention.mask_tables};
              });
}

void PlannedAttention::classify_dense(LaunchPlan& plan, const core::Problem& problem,
                                      const TileShape& shape) {
  const core::InputBroadcast mask = problem.dense_mask();
  const rules::BroadcastShape stored = stored_shape(mask);
  rules::BroadcastShape tiles = stored;
  tiles.queries = ceil_div(stored.queries, shape.queries);
  tiles.keys = ceil_div(stored.keys, shape.keys);
  classes_ = plan.reserve(tiles.size());
  attention_.mask_tables.classes.strides = rules::contiguous_strides(tiles);
  if (packs_mask(problem)) visible_slots_ = plan.reserve(tiles.size() * packed_tile_bytes(shape));
  launch_pass(plan, kClassifyDense, {}, tiles.size(),
              [=, classes = classes_, slots = visible_slots_](void* workspace) {
                return passes::ClassifyDenseParams{broadcast_tensor(mask),
                                                   stored,
                                                   shape.queries,
                                                   shape.keys,
                                                   classes.in<rules::TileClass>(workspace),
                                                   slots.in<u32>(workspace),
                                                   shape.owner == Owner::keys};
              });
}

void PlannedAttention::classify_own_blocks(LaunchPlan& plan, const core::Problem& problem,
                                           const TileShape& shape) {
  const auto side = [](int tile_rows) {
    return greater(tile_rows, rules::kCellRows) / rules::kCellRows * rules::kCellRows;
  };
  const auto own = core::lay_out_classes(problem, side(shape.queries / shape.packed_heads), side(shape.keys));
  if (!own) return;
  attention_.mask.block_classes = own->classes;
  block_classes_ = plan.reserve(own->bytes);
  classify_function(plan, problem, own->classes, block_classes_);
}

void PlannedAttention::reserve_function_steps(LaunchPlan& plan, const core::Problem& problem,
                                              const TileShape& shape) {
  const rules::Sequences& sequences = problem.sequences;
  const bool owns_keys = shape.owner == Owner::keys;
  FunctionSteps& steps = attention_.mask_tables.function_steps;
  steps.numbers = {shape.owned_rows(), shape.packed_heads};
  const i64 tiles = steps.numbers.count(owns_keys ? sequences.keys : sequences.queries, sequences.batch_size);
  // They take at most a quarter as much room as q.
  const i64 affordable = i64{problem.query_heads / shape.packed_heads} * problem.head_size / 32;
  const i64 streamed =
      ceil_div((owns_keys ? sequences.queries : sequences.keys).most_rows(), shape.streamed_rows());
  steps.of_tile =
      static_cast<int>(std::min({affordable, streamed, FunctionSteps::kMost / greater<i64>(tiles, 1)}));
  function_slots_ = plan.reserve(tiles * steps.of_tile * packed_tile_bytes(shape));
}

}  // namespace foveal::cuda
