// Finds the class of each block under a mask function. A warp takes some blocks of one row.
//
// Interval arithmetic settles most blocks, a lane to each. It starts from the exact ranges of the values that
// read only the query or only the key. The warp evaluates the remaining blocks pair by pair.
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
    const NumberedTile row(sequences, sequences.queries, {grid.queries},
                           params.attention.query_heads / grid.heads_alike,
                           ptx::block_index() / params.shares);
    if (!row.exists()) return;
    ClassifyFunction(params.attention, row.sequence, row.head * grid.heads_alike, row.first_row)
        .classify(ptx::block_index() % params.shares * kWarps + ptx::warp_index(), params.shares * kWarps);
  }

 private:
  using TileClass = rules::TileClass;

  FOVEAL_DEVICE ClassifyFunction(const Attention& attention, const rules::Sequence& sequence, int head,
                                 int first_query)
      : classes_(attention.mask.block_classes),
        function_{attention.captures, sequence.batch, head},
        row_(classes_.row(sequence, head, first_query)),
        key_count_(sequence.keys.length),
        queries_{first_query, lesser(first_query + classes_.grid.queries, sequence.queries.length)},
        in_band_(attention.mask.columns.band(attention.mask.band, attention.sequences.origin, sequence)
                     .key_tiles(queries_, classes_.grid.keys)
                     .tiles) {}

  /// The blocks `first`, `first + stride`, and so on.
  FOVEAL_DEVICE void classify(int first, int stride) const {
    const auto of_queries =
        ranges_over(queries_, [&](int query) { return function_.of_query({query, 0, 0}); });
    const int blocks = ceil_div<int>(key_count_, classes_.grid.keys);
    FOVEAL_NO_UNROLL
    for (; first < blocks; first += ptx::kWarpSize * stride) {
      const int own = first + ptx::lane() * stride;
      decltype(function_.of_key({})) of_keys{};
      for_each_block(in_band_.contains(own), first, stride, [&](Interval keys, bool is_own) {
        const auto ranges = ranges_over(keys, [&](int key) { return function_.of_key({0, key, 0}); });
        if (is_own) of_keys = ranges;
      });
      const rules::Range visible =
          in_band_.contains(own) ? function_.bound(of_queries, of_keys) : rules::Range{0, 0};
      TileClass found = visible.low == 0 ? TileClass::hidden : TileClass::whole;
      for_each_block(!visible.is_single(), first, stride, [&](Interval keys, bool is_own) {
        const TileClass exact = by_pairs(keys);
        if (is_own) found = exact;
      });
      if (own < blocks) row_[own * classes_.key_stride] = static_cast<unsigned char>(found);
    }
  }

  /// All lanes call visit(keys, whether it is this lane's) for each lane's block that is `wanted`.
  template <class Visit>
  FOVEAL_DEVICE void for_each_block(bool wanted, int first, int stride, Visit visit) const {
    FOVEAL_NO_UNROLL
    for (u32 left = ptx::lanes_where(wanted); left != 0; left &= left - 1) {
      const int lane = ptx::first_lane(left);
      const int first_key = (first + lane * stride) * classes_.grid.keys;
      visit(Interval{first_key, lesser(first_key + classes_.grid.keys, key_count_)}, lane == ptx::lane());
    }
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

  [[nodiscard]] FOVEAL_DEVICE TileClass by_pairs(Interval keys) const {
    constexpr int kQueriesAtOnce = Config::MaskFunction::kLong ? 1 : 4;
    bool any_visible = false;
    bool any_hidden = false;
    FOVEAL_NO_UNROLL
    for (int first_query = queries_.begin; first_query < queries_.end; first_query += kQueriesAtOnce) {
      FOVEAL_NO_UNROLL
      for (int first_key = keys.begin; first_key < keys.end; first_key += ptx::kWarpSize) {
        const int key = lesser(first_key + ptx::lane(), keys.end - 1);
        FOVEAL_UNROLL
        for (int n = 0; n < kQueriesAtOnce; ++n) {
          const int query = lesser(first_query + n, queries_.end - 1);
          const bool visible = function_.evaluate({query, key, key - query});
          any_visible |= visible, any_hidden |= !visible;
        }
      }
      any_visible = ptx::any_lane(any_visible), any_hidden = ptx::any_lane(any_hidden);
      if (any_visible && any_hidden) return TileClass::partial;
    }
    return any_visible ? TileClass::whole : TileClass::hidden;
  }

  const rules::BlockClasses& classes_;
  typename Config::MaskFunction function_;
  unsigned char* row_;
  int key_count_;
  Interval queries_;
  Interval in_band_;
};

}  // namespace foveal::passes
