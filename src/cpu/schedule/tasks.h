// Cuts a problem into tasks. The cuts depend on the problem and the thread count, never on timing.
#pragma once

#include <span>
#include <vector>

#include "core/problem.h"
#include "cpu/masks/head_mask.h"
#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// The most queries in a block: more would crowd its scratch out of the second-level cache.
int largest_block(const core::Problem& problem);

/// The blocks of the sequences with at least `fewest_queries`, in order; each stands for one task per query
/// head. They are made smaller than the largest where that is needed to share out each of `waves` equal parts
/// of the work evenly.
std::vector<QueryBlock> cut_into_blocks(const core::Problem& problem, const MaskSummary& masks,
                                        int fewest_queries, int threads, i64 waves = 1);

/// A task of the backward pass: all or some of a group's work. Its steps go through the group's heads for
/// the first block, then for the second, and so on.
struct GroupPart {
  Group group{};
  /// All the blocks of the group's sequence.
  std::span<const QueryBlock> blocks{};
  i64 first_step = 0;
  i64 end_step = 0;
  /// Covers the keys that those steps visit.
  Interval keys{};
  double cost = 0;
};

/// The parts of `groups`, in order. A large group is cut where one thread's equal share of their work ends,
/// so there are fewer cuts than threads. With `heads_together` the cuts fall between blocks.
std::vector<GroupPart> cut_into_parts(const core::Problem& problem, std::span<const QueryBlock> blocks,
                                      std::span<const Group> groups, bool heads_together, int threads);

}  // namespace foveal::cpu
