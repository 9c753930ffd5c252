#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>

#include "cpu/head_rules.h"

namespace foveal::cpu {
namespace {

/// Packing a query costs about as much as this many more keys would, and the same for a key.
constexpr double kPackingCost = 16;
/// No block should exceed this fraction of a thread's share.
constexpr double kLargestBlockShare = 1.0 / 8;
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

QueryBlock make_block(const core::Problem& problem, const rules::Sequence& sequence, Interval queries) {
  const auto tiles = BandRules(problem, sequence, 0).mask.key_tiles(queries, kTileKeys);
  Interval keys;
  if (tiles.steps() > 0) {
    keys = {tiles.tile(0) * kTileKeys,
            std::min((tiles.tile(tiles.steps() - 1) + 1) * kTileKeys, sequence.keys.length)};
  }
  const int visited = std::min(tiles.steps() * kTileKeys, keys.size());
  const double pairs = (queries.size() + kPackingCost) * (visited + kPackingCost);
  return {.batch = sequence.batch,
          .queries = queries,
          .keys = keys,
          .cost = pairs * (problem.head_size + problem.value_size)};
}

std::vector<QueryBlock> blocks_of_size(const core::Problem& problem, int size) {
  std::vector<QueryBlock> blocks;
  for (int batch = 0; batch < problem.sequences.batch_size; ++batch) {
    const rules::Sequence sequence = problem.sequences[batch];
    const int length = sequence.queries.length;
    for (int first = 0; first < length; first += size) {
      blocks.push_back(make_block(problem, sequence, {first, std::min(first + size, length)}));
    }
  }
  return blocks;
}

}  // namespace

int largest_block(const core::Problem& problem) {
  return problem.head_size + problem.value_size <= 256 ? kMaxBlockQueries : kMaxBlockQueries / 2;
}

std::vector<QueryBlock> cut_into_blocks(const core::Problem& problem, int threads) {
  if (problem.query_heads == 0) return {};
  for (int size = largest_block(problem);; size /= 2) {
    std::vector<QueryBlock> blocks = blocks_of_size(problem, size);
    const double limit = cost_of(blocks) * problem.query_heads / threads * kLargestBlockShare;
    const bool even =
        std::ranges::all_of(blocks, [&](const QueryBlock& block) { return block.cost <= limit; });
    if (even || threads == 1 || size == kMinBlockQueries) return blocks;
  }
}

std::vector<GroupPart> cut_into_parts(const core::Problem& problem, std::span<const QueryBlock> blocks,
                                      int threads) {
  if (problem.key_heads == 0) return {};
  const int group_size = problem.group_size();
  const double share = cost_of(blocks) * problem.query_heads / threads;
  std::vector<GroupPart> parts;
  double cost_so_far = 0;

  const auto add_group = [&](Group group, std::span<const QueryBlock> own_blocks) {
    const bool may_cut = cost_of(own_blocks) * group_size > share * kSmallGroupShare;
    GroupPart part{.group = group, .blocks = own_blocks};
    double owner = 0;
    for (const QueryBlock& block : own_blocks) {
      for (int head = 0; head < group_size; ++head) {
        // A step belongs to the share in which its middle lies.
        const double step_owner = std::floor((cost_so_far + block.cost / 2) / share);
        if (may_cut && step_owner != owner && part.end_step > part.first_step) {
          parts.push_back(part);
          part = {
              .group = group, .blocks = own_blocks, .first_step = part.end_step, .end_step = part.end_step};
        }
        owner = step_owner;
        ++part.end_step;
        part.keys = hull(part.keys, block.keys);
        part.cost += block.cost;
        cost_so_far += block.cost;
      }
    }
    parts.push_back(part);
  };

  for (int batch = 0; batch < problem.sequences.batch_size; ++batch) {
    const auto own_blocks = std::ranges::equal_range(blocks, batch, {}, &QueryBlock::batch);
    for (int key_head = 0; key_head < problem.key_heads; ++key_head) add_group({batch, key_head}, own_blocks);
  }
  return parts;
}

}  // namespace foveal::cpu
