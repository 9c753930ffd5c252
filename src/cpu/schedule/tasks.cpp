#include "cpu/schedule/tasks.h"

#include <algorithm>
#include <cmath>

#include "cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

/// Packing a query costs about as much as this many more keys would, and the same for a key.
constexpr double kPackingCost = 16;
/// Groups below this fraction of a thread's share even out by themselves, and are never cut.
constexpr double kSmallGroupShare = 1.0 / 16;

Interval hull(Interval a, Interval b) {
  if (a.size() == 0) return b;
  if (b.size() == 0) return a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

double cost_of(std::span<const QueryBlock> blocks) {
  double cost = 0;
  for (const QueryBlock& block : blocks) cost += block.cost;
  return cost;
}

double highest_cost(const QueryBlock& block) {
  return block.head_costs.empty() ? block.cost : std::ranges::max(block.head_costs);
}

/// The keys that a block visits under one head's masks.
struct Visit {
  Interval hull{};
  int count = 0;
};

Visit visit_of(const HeadMask& mask, Interval queries, int key_count, bool skips_tiles) {
  const rules::TileRange band = mask.band().key_tiles(queries, kTileKeys);
  if (band.steps() == 0) return {};
  if (!mask.sparse() || !skips_tiles) {
    const Interval keys{band.tiles.begin * kTileKeys, keys_of_tile(band.tiles.end - 1, key_count).end};
    return {keys, keys.size()};
  }
  Visit visit;
  for (int tile = mask.next_tile(queries, band, band.tiles.begin); tile < band.tiles.end;
       tile = mask.next_tile(queries, band, tile + 1)) {
    const Interval keys = keys_of_tile(tile, key_count);
    visit = {hull(visit.hull, keys), visit.count + keys.size()};
  }
  return visit;
}

void measure(const core::Problem& problem, const MaskSummary& masks, QueryBlock& block) {
  const rules::Sequence sequence = problem.sequences[block.batch];
  const int alike = problem.heads_alike();
  // A named key is visited even if a mask hides its whole tile.
  const bool indexed = problem.has(Features::key_indices);
  for (int head = 0; head < problem.query_heads; head += alike) {
    const Visit visit =
        visit_of(HeadMask(problem, masks, sequence, head), block.queries, sequence.keys.length, !indexed);
    const int keys = indexed ? problem.key_indices.count : visit.count;
    const double pairs = (block.queries.size() + kPackingCost) * (keys + kPackingCost);
    const double cost = pairs * (problem.head_size + problem.value_size);
    block.keys = hull(block.keys, visit.hull);
    block.cost += cost * alike / problem.query_heads;
    if (alike < problem.query_heads) block.head_costs.resize(head + alike, static_cast<float>(cost));
  }
}

std::vector<QueryBlock> blocks_of_size(const core::Problem& problem, const MaskSummary& masks,
                                       int fewest_queries, int size, int threads) {
  std::vector<QueryBlock> blocks;
  for (int batch = 0; batch < problem.sequences.batch_size; ++batch) {
    const int length = problem.sequences.queries.span(batch).length;
    if (length < fewest_queries) continue;
    for (int first = 0; first < length; first += size) {
      blocks.push_back({.batch = batch, .queries = {first, std::min(first + size, length)}});
    }
  }
  const bool sparse = problem.is_sparse();
  const double keys = sparse ? 1.0 * problem.likely_keys * problem.query_heads / problem.heads_alike() : 0;
  parallel_for(std::ssize(blocks), kScalarCost + keys, threads,
               [&](i64 task) { measure(problem, masks, blocks[task]); });
  return blocks;
}

}  // namespace

int largest_block(const core::Problem& problem) {
  return problem.head_size + problem.value_size <= 256 ? kMaxBlockQueries : kMaxBlockQueries / 2;
}

std::vector<QueryBlock> cut_into_blocks(const core::Problem& problem, const MaskSummary& masks,
                                        int fewest_queries, int threads, i64 waves) {
  if (problem.query_heads == 0) return {};
  for (int size = largest_block(problem);; size /= 2) {
    std::vector<QueryBlock> blocks = blocks_of_size(problem, masks, fewest_queries, size, threads);
    const double share = cost_of(blocks) * problem.query_heads / static_cast<double>(threads * waves);
    const double limit = share * kLargestTaskShare;
    const bool even =
        std::ranges::all_of(blocks, [&](const QueryBlock& block) { return highest_cost(block) <= limit; });
    if (even || threads == 1 || size == kMinBlockQueries) return blocks;
  }
}

std::vector<GroupPart> cut_into_parts(const core::Problem& problem, std::span<const QueryBlock> blocks,
                                      std::span<const Group> groups, bool heads_together, int threads) {
  const int group_size = problem.group_size();
  const auto cost_of_heads = [&](const QueryBlock& block, Group group, Interval members) {
    double cost = 0;
    for (int member = members.begin; member < members.end; ++member) {
      cost += block.cost_of(group.key_head * group_size + member);
    }
    return cost;
  };

  std::vector<GroupPart> wholes;
  wholes.reserve(groups.size());
  double share = 0;
  for (const Group group : groups) {
    GroupPart whole{.group = group,
                    .blocks = std::ranges::equal_range(blocks, group.batch, {}, &QueryBlock::batch)};
    for (const QueryBlock& block : whole.blocks) whole.cost += cost_of_heads(block, group, {0, group_size});
    share += whole.cost / threads;
    wholes.push_back(whole);
  }

  const int stride = heads_together ? group_size : 1;
  std::vector<GroupPart> parts;
  parts.reserve(groups.size() + threads);
  double cost_so_far = 0;
  for (const GroupPart& whole : wholes) {
    const bool may_cut = whole.cost > share * kSmallGroupShare;
    GroupPart part{.group = whole.group, .blocks = whole.blocks};
    double owner = 0;
    for (const QueryBlock& block : whole.blocks) {
      for (int member = 0; member < group_size; member += stride) {
        const double cost = cost_of_heads(block, whole.group, {member, member + stride});
        // Steps belong to the share in which their middle lies.
        const double next_owner = std::floor((cost_so_far + cost / 2) / share);
        if (may_cut && next_owner != owner && part.end_step > part.first_step) {
          parts.push_back(part);
          part = {.group = whole.group,
                  .blocks = whole.blocks,
                  .first_step = part.end_step,
                  .end_step = part.end_step};
        }
        owner = next_owner;
        part.end_step += stride;
        part.keys = hull(part.keys, block.keys);
        part.cost += cost;
        cost_so_far += cost;
      }
    }
    parts.push_back(part);
  }
  return parts;
}

}  // namespace foveal::cpu
