// Interval arithmetic settles most blocks, and whole runs of them at once. It starts from the exact ranges of
// the values that read only the query or only the key. Only the remaining blocks are evaluated pair by pair.
#include "cpu/masks/classify_function.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/functions/node_range.h"
#include "core/own_classes.h"
#include "cpu/functions/tile_functions.h"
#include "cpu/threads/parallel.h"

namespace foveal::cpu {
namespace {

using rules::Range;
using rules::TileClass;

/// One for each node.
using Ranges = std::vector<Range>;

/// One head of one sequence.
class Classifier {
 public:
  Classifier(const core::Problem& problem, const rules::BlockClasses& classes, int batch, int head)
      : problem_(problem),
        program_(problem.mask_function->program),
        classes_(classes),
        sequence_(problem.sequences[batch]),
        head_(head),
        blocks_(ceil_div<int>(sequence_.keys.length, classes.grid.keys)),
        leaves_(static_cast<int>(std::bit_ceil(static_cast<unsigned>(blocks_)))) {}

  void classify_rows(Interval rows) {
    rows.end = lesser(rows.end, ceil_div<int>(sequence_.queries.length, classes_.grid.queries));
    if (rows.size() == 0 || blocks_ == 0) return;
    sum_up_keys();
    for (int row = rows.begin; row < rows.end; ++row) {
      queries_ = block_of(row, classes_.grid.queries, sequence_.queries.length);
      ranges_ = ranges_along(queries_, true);
      in_band_ = problem_.band_of(sequence_).key_tiles(queries_, classes_.grid.keys).tiles;
      classify_run(1, {0, leaves_});
    }
  }

 private:
  static Interval block_of(int index, int size, int length) {
    return {index * size, lesser(index * size + size, length)};
  }

  [[nodiscard]] Interval keys_of(int block) const {
    return block_of(block, classes_.grid.keys, sequence_.keys.length);
  }

  /// Right for the nodes that do not read the other side.
  Ranges ranges_along(Interval positions, bool are_queries) {
    Ranges ranges(program_.graph.size(), Range{Range::kHighest, Range{}.low});
    for (int first = positions.begin; first < positions.end; first += kTileKeys) {
      const Interval some{first, lesser(first + kTileKeys, positions.end)};
      const Interpreter& values =
          evaluate(are_queries ? some : Interval{0, 1}, are_queries ? Interval{0, 1} : some, are_queries);
      for (const int node : program_.steps) {
        if (program_.graph[node].is_real()) continue;
        const auto [low, high] = std::ranges::minmax(std::span(values.integers(node, 0), some.size()));
        ranges[node] = hull(ranges[node], {low, high});
      }
    }
    return ranges;
  }

  const Interpreter& evaluate(Interval queries, Interval keys, bool rows_are_keys) {
    return functions_.evaluate_mask(problem_,
                                    functions_.grid_of(sequence_.batch, head_, queries, keys, rows_are_keys));
  }

  /// A binary tree over the blocks of keys. The root is entry 1, and entry n has children 2n and 2n + 1.
  void sum_up_keys() {
    of_keys_.resize(std::size_t{2} * leaves_);
    for (int leaf = 0; leaf < leaves_; ++leaf)
      of_keys_[leaves_ + leaf] =
          leaf < blocks_ ? ranges_along(keys_of(leaf), false) : of_keys_[leaves_ + leaf - 1];
    for (std::size_t entry = leaves_ - 1; entry > 0; --entry) {
      of_keys_[entry].resize(program_.graph.size());
      std::ranges::transform(of_keys_[2 * entry], of_keys_[2 * entry + 1], of_keys_[entry].begin(),
                             [](Range a, Range b) { return hull(a, b); });
    }
  }

  void classify_run(int entry, Interval run) {
    const bool in_band = run.begin < in_band_.end && in_band_.begin < run.end;
    const Range visible = in_band ? range_of_result(of_keys_[entry]) : Range{0, 0};
    if (!visible.is_single() && run.size() > 1) {
      const int middle = run.begin + run.size() / 2;
      classify_run(2 * entry, {run.begin, middle});
      classify_run(2 * entry + 1, {middle, run.end});
      return;
    }
    const TileClass found = !visible.is_single() ? by_pairs(keys_of(run.begin))
                            : visible.low == 0   ? TileClass::hidden
                                                 : TileClass::whole;
    unsigned char* const row = classes_.row(sequence_, head_, queries_.begin);
    for (int block = run.begin; block < lesser(run.end, blocks_); ++block)
      row[block * classes_.key_stride] = static_cast<unsigned char>(found);
  }

  Range range_of_result(const Ranges& of_keys) {
    for (const int number : program_.steps) {
      const core::Node& node = program_.graph[number];
      if (!node.reads_any(core::kReadsKey) || node.is_real()) continue;
      ranges_[number] =
          node.reads_both_sides() ? core::range_of(program_.graph, number, ranges_) : of_keys[number];
    }
    return ranges_[program_.result];
  }

  TileClass by_pairs(Interval keys) {
    constexpr int kQueriesAtOnce = 16;
    bool any_visible = false;
    bool any_hidden = false;
    for (int query = queries_.begin; query < queries_.end; query += kQueriesAtOnce) {
      for (int key = keys.begin; key < keys.end; key += kTileKeys) {
        const Interval rows{query, lesser(query + kQueriesAtOnce, queries_.end)};
        const Interval columns{key, lesser(key + kTileKeys, keys.end)};
        const Interpreter& values = evaluate(rows, columns, false);
        for (int row = 0; row < rows.size(); ++row) {
          const auto [low, high] =
              std::ranges::minmax(std::span(values.integers(program_.result, row), columns.size()));
          any_hidden |= low == 0, any_visible |= high != 0;
        }
        if (any_visible && any_hidden) return TileClass::partial;
      }
    }
    return any_visible ? TileClass::whole : TileClass::hidden;
  }

  const core::Problem& problem_;
  const core::Program& program_;
  const rules::BlockClasses& classes_;
  rules::Sequence sequence_;
  int head_;
  int blocks_;
  int leaves_;
  TileFunctions functions_;
  std::vector<Ranges> of_keys_;
  /// For the present row.
  Interval queries_{};
  Interval in_band_{};
  Ranges ranges_;
};

}  // namespace

void classify_function(const core::Problem& problem, const rules::BlockClasses& classes, int threads) {
  const int heads = problem.query_heads / classes.grid.heads_alike;
  const i64 planes = i64{core::classified_sequences(problem, classes)} * heads;
  // Each task sums up all the keys, so a plane is cut only to give threads work.
  const int rows = ceil_div<int>(problem.sequences.queries.most_rows(), classes.grid.queries);
  const auto parts =
      static_cast<int>(lesser<i64>(ceil_div<i64>(i64{2} * threads, greater<i64>(planes, 1)), rows));
  const double cost = kScalarCost * problem.sequences.keys.most_rows();
  parallel_for(planes * parts, cost, threads, [&](i64 task) {
    const auto batch = static_cast<int>(task / parts / heads);
    const int own_rows =
        ceil_div(ceil_div<int>(problem.sequences.queries.span(batch).length, classes.grid.queries), parts);
    const int first = static_cast<int>(task % parts) * own_rows;
    Classifier(problem, classes, batch, static_cast<int>(task / parts % heads) * classes.grid.heads_alike)
        .classify_rows({first, first + own_rows});
  });
}

}  // namespace foveal::cpu
