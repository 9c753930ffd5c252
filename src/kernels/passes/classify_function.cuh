// Finds the class of each block under a mask function. Each warp takes a row, and each lane a block of it.
//
// Interval arithmetic settles most blocks. It starts from the exact ranges of the values that read only the
// query or only the key, and the warps share the work on the latter. A warp evaluates its remaining blocks
// pair by pair.
#pragma once

#include "kernels/functions/operations.cuh"
#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"

namespace foveal::passes {

template <class Config>
concept ClassifyFunctionConfig = requires {
  typename Config::MaskFunction;  // With `of_query`, `of_key` and `bound`; see cuda/plan/functions/source.h.
};

template <ClassifyFunctionConfig Config>
class ClassifyFunction {
 public:
  using Params = ClassifyFunctionParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::Sequences& sequences = params.attention.sequences;
    const rules::BlockGrid& grid = params.attention.mask.block_classes.grid;
    const NumberedTile rows(sequences, sequences.queries, {params.rows_at_once * grid.queries},
                            params.attention.query_heads / grid.heads_alike,
                            ptx::block_index() / params.shares);
    const int first = ptx::block_index() % params.shares * params.columns_at_once;
    const Interval columns{
        first, lesser(first + params.columns_at_once, ceil_div<int>(rows.sequence.keys.length, grid.keys))};
    if (!rows.exists() || columns.size() == 0) return;
    const ClassifyFunction blocks(params.attention, rows.sequence, rows.head * grid.heads_alike, columns);
    __shared__ Fragment of_keys[ptx::kWarpSize];
    for (int column = ptx::warp_index(); column < columns.size(); column += kWarps) {
      const KeyRanges ranges =
          ranges_over(blocks.keys_of(column), [&](int key) { return blocks.function_.of_key({0, key, 0}); });
      if (ptx::lane() == 0) of_keys[column] = __builtin_bit_cast(Fragment, ranges);
    }
    __syncthreads();
    if (ptx::warp_index() >= params.rows_at_once) return;
    blocks.classify_row(rows.first_row + ptx::warp_index() * grid.queries,
                        __builtin_bit_cast(KeyRanges, of_keys[lesser(ptx::lane(), columns.size() - 1)]));
  }

 private:
  using TileClass = rules::TileClass;
  using Function = typename Config::MaskFunction;
  using KeyRanges = typename Function::KeyRanges;
  /// The same with no constructor, as shared memory needs.
  using Fragment = Vector<i64, sizeof(KeyRanges) / sizeof(i64)>;

  FOVEAL_DEVICE ClassifyFunction(const Attention& attention, const rules::Sequence& sequence, int head,
                                 Interval columns)
      : attention_(attention),
        sequence_(sequence),
        head_(head),
        columns_(columns),
        function_{attention.captures, sequence.batch, head} {}

  [[nodiscard]] FOVEAL_DEVICE Interval keys_of(int column) const {
    const int first = (columns_.begin + column) * classes_.grid.keys;
    return {first, lesser(first + classes_.grid.keys, sequence_.keys.length)};
  }

  FOVEAL_DEVICE void classify_row(int first_query, const KeyRanges& of_keys) const {
    const Interval queries{first_query,
                           lesser(first_query + classes_.grid.queries, sequence_.queries.length)};
    if (queries.size() == 0) return;
    const int own = columns_.begin + ptx::lane();
    const rules::BandMask band =
        attention_.mask.columns.band(attention_.mask.band, attention_.sequences.origin, sequence_);
    const bool in_band =
        own < columns_.end && band.key_tiles(queries, classes_.grid.keys).tiles.contains(own);
    const auto of_queries =
        ranges_over(queries, [&](int query) { return function_.of_query({query, 0, 0}); });
    const rules::Range visible = in_band ? function_.bound(of_queries, of_keys) : rules::Range{0, 0};
    TileClass found = visible.low == 0 ? TileClass::hidden : TileClass::whole;
    FOVEAL_NO_UNROLL
    for (u32 left = ptx::lanes_where(!visible.is_single()); left != 0; left &= left - 1) {
      const TileClass exact = by_pairs(queries, keys_of(ptx::first_lane(left)));
      if (ptx::first_lane(left) == ptx::lane()) found = exact;
    }
    if (own < columns_.end)
      classes_.row(sequence_, head_, first_query)[own * classes_.key_stride] =
          static_cast<unsigned char>(found);
  }

  /// All lanes take part. A range beyond 32 bits counts as unknown.
  template <class At>
  FOVEAL_DEVICE static auto ranges_over(Interval positions, At at) {
    const auto at_lane = [&](int first) { return at(lesser(first + ptx::lane(), positions.end - 1)); };
    auto ranges = at_lane(positions.begin);
    constexpr int kCount = sizeof(ranges) / sizeof(rules::Range);
    FOVEAL_NO_UNROLL
    for (int first = positions.begin + ptx::kWarpSize; first < positions.end; first += ptx::kWarpSize) {
      const auto more = at_lane(first);
      FOVEAL_UNROLL
      for (int n = 0; n < kCount; ++n) ranges.of[n] = hull(ranges.of[n], more.of[n]);
    }
    FOVEAL_UNROLL
    for (rules::Range& range : ranges.of) {
      const rules::Range joined{~ptx::max_in_warp(~static_cast<int>(range.low)),
                                ptx::max_in_warp(static_cast<int>(range.high))};
      range = ptx::any_lane(!range.fits(31)) ? rules::Range{} : joined;
    }
    return ranges;
  }

  [[nodiscard]] FOVEAL_DEVICE TileClass by_pairs(Interval queries, Interval keys) const {
    constexpr int kQueriesAtOnce = Function::kLong ? 1 : 4;
    bool any_visible = false;
    bool any_hidden = false;
    // Far corners tend to differ, so it takes the queries from both ends.
    const auto query_at = [&](int n) { return n % 2 == 0 ? queries.begin + n / 2 : queries.end - 1 - n / 2; };
    FOVEAL_NO_UNROLL
    for (int first = 0; first < queries.size(); first += kQueriesAtOnce) {
      FOVEAL_NO_UNROLL
      for (int first_key = keys.begin; first_key < keys.end; first_key += ptx::kWarpSize) {
        const int key = lesser(first_key + ptx::lane(), keys.end - 1);
        FOVEAL_UNROLL
        for (int n = 0; n < kQueriesAtOnce; ++n) {
          const int query = query_at(lesser(first + n, queries.size() - 1));
          const bool visible = function_.evaluate({query, key, key - query});
          any_visible |= visible, any_hidden |= !visible;
        }
      }
      any_visible = ptx::any_lane(any_visible), any_hidden = ptx::any_lane(any_hidden);
      if (any_visible && any_hidden) return TileClass::partial;
    }
    return any_visible ? TileClass::whole : TileClass::hidden;
  }

  const Attention& attention_;
  const rules::BlockClasses& classes_ = attention_.mask.block_classes;
  const rules::Sequence& sequence_;
  int head_;
  Interval columns_;
  Function function_;
};

}  // namespace foveal::passes
