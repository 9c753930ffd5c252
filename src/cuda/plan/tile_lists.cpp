#include "cuda/plan/tile_lists.h"

#include "cuda/plan/pass_launch.h"

namespace foveal::cuda {
namespace {

constexpr KernelTemplate kLink{"foveal_link_blocks", "kernels/passes/list_blocks.cuh", "passes::LinkBlocks"};
constexpr KernelTemplate kList{"foveal_list_blocks", kLink.header, "passes::ListBlocks"};

/// The most runs of `other` rows that a run of `rows` meets. Both follow one another from row 0.
i64 most_met(int rows, int other) {
  return rows % other == 0 || other % rows == 0 ? ceil_div(rows, other) : ceil_div(rows, other) + 1;
}

TileLists lay_out(const core::Problem& problem, const TileShape& shape) {
  const int alike = problem.mask.block_lists.grid.heads_alike;
  const int members = shape.owner == Owner::keys && alike == 1 ? greater(problem.group_size(), 1) : 1;
  return {.numbers = {shape.owned_rows(), shape.packed_heads},
          .heads = problem.query_heads / (alike * members),
          .heads_served = alike * members,
          .members = members};
}

}  // namespace

PlannedTileLists list_tiles(LaunchPlan& plan, const core::Problem& problem, const TileShape& shape) {
  const rules::Sequences& sequences = problem.sequences;
  const rules::BlockLists& blocks = problem.mask.block_lists;
  const rules::BlockGrid& grid = blocks.grid;
  const bool owns_keys = shape.owner == Owner::keys;
  const TileLists layout = lay_out(problem, shape);
  const i64 lists =
      layout.numbers.count(owns_keys ? sequences.keys : sequences.queries, sequences.batch_size) *
      layout.heads;
  const i64 positions =
      i64{ceil_div((owns_keys ? sequences.queries : sequences.keys).most_rows(), shape.streamed_rows())} *
      layout.members;
  const i64 tiles_of_row = blocks.slots() * most_met(grid.keys, shape.keys);
  const i64 block_rows = owns_keys
                             ? TileNumbers{grid.queries}.count(sequences.queries, sequences.batch_size) *
                                   (problem.query_heads / grid.heads_alike)
                             : 0;
  const i64 rows_of_tile = shape.queries % shape.packed_heads == 0
                               ? most_met(shape.queries / shape.packed_heads, grid.queries)
                               : 2;
  for (const i64 count : {lists, positions, block_rows, block_rows * blocks.slots()}) check_count(count);
  const i64 room =
      owns_keys ? lesser(block_rows * tiles_of_row * most_met(grid.queries, shape.queries), lists * positions)
                : lists * lesser(rows_of_tile * tiles_of_row, positions);
  check_count(room);

  const PlannedTileLists planned{layout, plan.reserve(lists * sizeof(Interval)),
                                 plan.reserve(room * sizeof(ListedTile))};
  // One more counts the room taken.
  const i64 chain_count = TileNumbers{grid.keys}.count(sequences.keys, sequences.batch_size) * layout.heads *
                          passes::BlockLink::kChains;
  const Address chains = owns_keys ? reserve_zeros(plan, (chain_count + 1) * sizeof(int)) : Address{};
  const Address links = plan.reserve(block_rows * blocks.slots() * sizeof(passes::BlockLink));
  const auto make_params = [=, attention = attention_of(problem)](void* workspace) {
    passes::ListBlocksParams params{.attention = attention,
                                    .owns_keys = owns_keys,
                                    .streamed_rows = shape.streamed_rows(),
                                    .list_count = static_cast<int>(lists),
                                    .room = static_cast<int>(room),
                                    .taken = owns_keys ? chains.in<int>(workspace) + chain_count : nullptr,
                                    .block_rows = static_cast<int>(block_rows),
                                    .links = links.in<passes::BlockLink>(workspace),
                                    .chains = chains.in<int>(workspace)};
    params.attention.mask_tables.lists = planned.in(workspace);
    return params;
  };
  launch_pass(plan, kLink, {}, ceil_div<i64>(block_rows, passes::kWarps), make_params);
  launch_pass(plan, kList, {}, ceil_div<i64>(lists, passes::kWarps), make_params);
  return planned;
}

}  // namespace foveal::cuda
