#include "cpu/masks/block_summary.h"

#include <algorithm>

#include "core/own_classes.h"
#include "cpu/masks/classify_function.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"

namespace foveal::cpu {

using rules::TileClass;

static_assert(kTileKeys == rules::kCellRows && rules::kCellRows % kMinBlockQueries == 0);

BlockSummary::BlockSummary(const core::Problem& problem, int threads)
    : has_lists_(problem.has(Features::block_lists) && !problem.has(Features::key_indices)),
      classes_(problem.mask.block_classes) {
  if (has_lists_) sort_lists(problem, threads);
  constexpr int kBlockRows = 2 * rules::kCellRows;
  if (const auto own = core::lay_out_classes(problem, kBlockRows, kBlockRows)) {
    own_classes_.resize(own->bytes);
    classes_ = own->classes;
    classes_.data = own_classes_.data();
    classify_function(problem, classes_, threads);
  }
  grid_ = has_lists_                 ? problem.mask.block_lists.grid
          : classes_.data != nullptr ? classes_.grid
                                     : rules::BlockGrid{rules::kMaxRows};
}

void BlockSummary::sort_lists(const core::Problem& problem, int threads) {
  const rules::BlockLists& lists = problem.mask.block_lists;
  const bool by_sequence = (lists.partial.strides.batch | lists.partial.count_strides.batch |
                            lists.whole.strides.batch | lists.whole.count_strides.batch) != 0;
  const i64 rows = ceil_div<int>(problem.sequences.queries.most_rows(), lists.grid.queries);
  const i64 heads = problem.query_heads / lists.grid.heads_alike;
  list_strides_ = {by_sequence ? heads * rows : 0, rows, 1};
  lists_.resize((by_sequence ? problem.sequences.batch_size : 1) * heads * rows);
  const rules::Sequence longest{.keys = {0, problem.sequences.keys.most_rows()}};
  parallel_for(std::ssize(lists_), kScalarCost * lists.slots(), threads, [&](i64 task) {
    const rules::BlockRow row{static_cast<int>(task / rows / heads), static_cast<int>(task / rows % heads),
                              static_cast<int>(task % rows)};
    SortedList& sorted = lists_[task];
    for (int slot = 0; slot < lists.slots(); ++slot) {
      if (const int block = lists.block(longest, row, slot); block >= 0)
        sorted.push_back({block, slot < lists.partial.slots ? TileClass::partial : TileClass::whole});
    }
    // A block that is in both lists is found whole.
    std::ranges::sort(
        sorted, {}, [](Listed listed) { return std::pair(listed.block, listed.kind == TileClass::partial); });
  });
}

const BlockSummary::Listed* BlockSummary::listed_from(const rules::Sequence& sequence, int head, int query,
                                                      int tile) const {
  const SortedList& list = lists_[grid_.row_of(sequence, head, query).offset(list_strides_)];
  const auto found = std::ranges::lower_bound(list, tile * kTileKeys / grid_.keys, {}, &Listed::block);
  return found == list.end() ? nullptr : &*found;
}

TileClass BlockSummary::classify(const rules::Sequence& sequence, int head, Interval queries,
                                 int tile) const {
  const auto of_query = [&](int query) {
    if (!has_lists_) return classes_.of(sequence, head, query, tile * kTileKeys);
    const Listed* const listed = listed_from(sequence, head, query, tile);
    return listed != nullptr && listed->block == tile * kTileKeys / grid_.keys ? listed->kind
                                                                               : TileClass::hidden;
  };
  const TileClass first = of_query(queries.begin);
  for (int row = queries.begin / grid_.queries + 1; row * i64{grid_.queries} < queries.end; ++row) {
    if (of_query(row * grid_.queries) != first) return TileClass::partial;
  }
  return first;
}

int BlockSummary::next_candidate(const rules::Sequence& sequence, int head, Interval queries,
                                 int tile) const {
  if (!has_lists_) return tile + 1;
  int next = rules::kMaxRows / kTileKeys;
  for (int row = queries.begin / grid_.queries; row * i64{grid_.queries} < queries.end; ++row) {
    if (const Listed* const listed = listed_from(sequence, head, row * grid_.queries, tile + 1))
      next = lesser(next, listed->block * (grid_.keys / kTileKeys));
  }
  return greater(next, tile + 1);
}

}  // namespace foveal::cpu
