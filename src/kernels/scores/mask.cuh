// rules::Mask for a tile of scores in registers. Each kind has a fast test here. Any other would be
// tested element by element.
#pragma once

#include "kernels/scores/block_tests.cuh"
#include "kernels/scores/config.cuh"

namespace foveal {

/// What the masks other than the band do to a tile.
struct TileVerdict {
  bool hidden = false;
  /// Bits such as kBandTest.
  int tests = 0;
};

template <MaskConfig Config>
class TileMask {
 public:
  static constexpr bool kSparse = Config::kMasks != Features::none;
  static constexpr bool kListsBlocks = has_any(Config::kMasks, Features::block_lists);

  FOVEAL_DEVICE TileMask(const Attention& attention, const rules::Sequence& sequence)
      : attention_(attention), sequence_(sequence) {}

  [[nodiscard]] FOVEAL_DEVICE rules::BandMask band() const { return band_of<Config>(attention_, sequence_); }

  /// The queries in some rows of a tile, which are not empty.
  [[nodiscard]] FOVEAL_DEVICE Interval queries_in(Interval rows) const {
    return {query_in(rows.begin), query_in(rows.end - 1) + 1};
  }

  /// Under lists of blocks, the caller has found the tile's cells.
  [[nodiscard]] FOVEAL_DEVICE TileVerdict classify(int head, int query_tile, int key_tile,
                                                   BlockCells cells) const {
    const MaskTables& tables = attention_.mask_tables;
    using enum rules::TileClass;
    TileVerdict verdict{.tests = has_only(Config::kMasks, rules::kClassifiedMasks) ? 0 : kElementTest};
    if (has_seams()) verdict.tests |= kBandTest;
    const Interval queries =
        queries_in({query_tile * Config::kTileQueries, (query_tile + 1) * Config::kTileQueries});
    const Interval in_use{queries.begin, lesser(queries.end, sequence_.queries.length)};
    if constexpr (kHasColumns) {
      const int key_tiles = ceil_div(attention_.mask.columns.keys, Config::kTileKeys);
      const rules::ColumnBounds bounds = tables.bounds[column_mask_entry(head) * key_tiles + key_tile];
      const Interval ranks = ranks_around<Config>(attention_, sequence_, in_use);
      verdict.hidden = bounds.classify(ranks) == hidden;
      FOVEAL_UNROLL
      for (int i = 0; i < 2; ++i) verdict.tests |= bounds.may_hide(i, ranks) ? kIntervalTest << i : 0;
    }
    if constexpr (has_any(Config::kMasks, Features::dense_mask)) {
      const rules::BroadcastStrides& strides = tables.classes.strides;
      const auto of_tile = tables.classes.head<rules::TileClass>(
          sequence_, head)[query_tile * strides.query + key_tile * strides.key];
      verdict.hidden |= of_tile == hidden;
      verdict.tests |= of_tile == partial ? kElementTest : 0;
    }
    if constexpr (kHasBlocks) {
      const Interval keys{key_tile * Config::kTileKeys,
                          lesser((key_tile + 1) * Config::kTileKeys, sequence_.keys.length)};
      if constexpr (!kListsBlocks)
        cells = read_cells(attention_.mask.block_classes, sequence_, head, in_use, keys);
      verdict.hidden |= cells.visible() == 0;
      verdict.tests |= cells.tests(cells_of(in_use, keys), kHasFunction);
    }
    return verdict;
  }

  /// Runs a partial tile's tests, but for that of a PackedMask. All lanes take part.
  template <int kColumns, bool kTransposed>
  [[nodiscard]] FOVEAL_DEVICE VisibleSlots visible(int head, TilePlace<kTransposed> place, int tests) const {
    VisibleSlots slots;
    if (!kSparse || (tests & kBandTest) != 0) {
      const rules::BandMask in_band = band();
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = query_in(place.row + 8 * half);
        slots.rows[half] =
            slots_of<kColumns>(kTransposed ? in_band.queries_of(row) : in_band.keys_of(row), place);
      }
    }
    if (has_seams()) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        slots.rows[half] &= slots_of<kColumns>(between_seams(query_in(place.row + 8 * half)), place);
    }
    if constexpr (kHasColumns) {
      const rules::HiddenQueries* of_keys =
          attention_.mask_tables.hidden + column_mask_entry(head) * attention_.mask.columns.keys;
      FOVEAL_NO_UNROLL
      for (u32 left = tests / kIntervalTest % 4; left != 0; left &= left - 1) {
        // The band already hides the keys past the end, so any entry will do for them.
        const auto hidden_from = [&, interval = ~left % 2](int key) {
          return of_keys[lesser(key, attention_.mask.columns.keys - 1)].intervals[interval];
        };
        if (kHasRanks && attention_.mask.columns.ranks.reorder(sequence_.batch)) {
          hide_ranks<kColumns>(slots, hidden_from, place);
        } else {
          hide_columns<kColumns>(slots, hidden_from, place);
        }
      }
    }
    if constexpr (kHasBlocks)
      slots &= BlockTests<Config, kColumns, kTransposed>(attention_, sequence_, head, place, tests).visible();
    if constexpr (kByElement != Features::none) {
      if ((tests & kElementTest) != 0) hide_elements<kColumns>(slots, head, place);
    }
    return slots;
  }

 private:
  static constexpr bool kHasColumns = has_any(Config::kMasks, Features::column_mask);
  static constexpr bool kHasRanks = has_any(Config::kMasks, Features::query_ranks);
  static constexpr bool kHasBlocks = has_any(Config::kMasks, kBlockMasks);
  static constexpr bool kHasFunction = has_any(Config::kMasks, Features::mask_function);
  static constexpr Features kByElement =
      Config::kMasks - (Features::column_mask | Features::query_ranks | kBlockMasks |
                        (Config::kPackedMask ? Features::dense_mask : Features::none));
  static_assert(!kHasBlocks ||
                (Config::kTileQueries <= 128 && (Config::kTileKeys == 128 || Config::kTileKeys <= 64)));

  [[nodiscard]] FOVEAL_DEVICE int query_in(int row) const {
    return Config::kPacksHeads ? row / attention_.packed_heads : row;
  }

  [[nodiscard]] FOVEAL_DEVICE bool has_seams() const {
    return Config::kSharesTiles && sequence_.seams.given();
  }

  /// The rows of the tiny sequence that holds `row`.
  [[nodiscard]] FOVEAL_DEVICE Interval between_seams(int row) const {
    const auto lowest_bit = [](u64 bits) { return ptx::highest_bit(bits & -bits); };
    const auto [low, high] = sequence_.seams;
    const u64 through = (u64{2} << row % 64) - 1;
    const u64 low_before = row < 64 ? low & through : low;
    const u64 high_before = row < 64 ? 0 : high & through;
    return {high_before != 0 ? 64 + ptx::highest_bit(high_before) : ptx::highest_bit(low_before | 1),
            low != low_before     ? lowest_bit(low ^ low_before)
            : high != high_before ? 64 + lowest_bit(high ^ high_before)
                                  : rules::Seams::kRows};
  }

  template <int kColumns, bool kTransposed>
  FOVEAL_DEVICE static u32 slots_of(Interval columns, TilePlace<kTransposed> place) {
    return slots_within<kColumns>({columns.begin - place.column, columns.end - place.column});
  }

  [[nodiscard]] FOVEAL_DEVICE i64 column_mask_entry(int head) const {
    const rules::ColumnMask& mask = attention_.mask.columns;
    const int mask_head = mask.heads == 1 ? 0 : head / (attention_.query_heads / mask.heads);
    return i64{mask.batches == 1 ? 0 : sequence_.batch} * mask.heads + mask_head;
  }

  /// With keys as rows, each row loses an interval of columns.
  template <int kColumns, class HiddenFrom>
  FOVEAL_DEVICE static void hide_columns(VisibleSlots& slots, HiddenFrom hidden_from, TilePlace<true> place) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      slots.rows[half] &= ~slots_of<kColumns>(hidden_from(place.key(half, 0)), place);
  }

  /// With keys as columns, the eight lanes that hold the same keys take four keys each and work out a nibble
  /// for every row. A transposition then gives each lane its own rows.
  template <int kColumns, class HiddenFrom>
  FOVEAL_DEVICE void hide_columns(VisibleSlots& slots, HiddenFrom hidden_from, TilePlace<false> place) const {
    const int heads = Config::kPacksHeads ? int{attention_.packed_heads} : 1;
    const auto row_in_strip = [&](int query) {
      return clamped(lesser(query, sequence_.queries.length) * heads - place.first_row_of_warp(), 0,
                     kWarpRows);
    };
    u32 nibbles[2] = {};
    FOVEAL_UNROLL
    for (int bit = 0; bit < 4; ++bit) {
      const Interval queries = hidden_from(place.key(0, 4 * row_in_warp() + bit));
      const u64 ones = 0x1111111111111111 << bit;
      const u64 rows = ptx::shifted_up(ones, 4 * row_in_strip(queries.begin)) &
                       ~ptx::shifted_up(ones, 4 * row_in_strip(queries.end));
      nibbles[0] |= static_cast<u32>(rows), nibbles[1] |= static_cast<u32>(rows >> 32);
    }
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) slots.rows[half] &= ~transpose_nibbles(nibbles[half]);
  }

  /// Where the intervals count ranks, the queries in one need not be neighbours.
  template <int kColumns, class HiddenFrom, bool kTransposed>
  FOVEAL_DEVICE void hide_ranks(VisibleSlots& slots, HiddenFrom hidden_from,
                                TilePlace<kTransposed> place) const {
    const auto rank_at = [&](int half, int slot) {
      return attention_.mask.columns.ranks.of(sequence_.batch, query_in(place.query(half, slot)));
    };
    const auto interval_at = [&](int half, int slot) { return hidden_from(place.key(half, slot)); };
    if constexpr (kTransposed) {
      const Interval of_rows[] = {interval_at(0, 0), interval_at(1, 0)};
      hide_where<kColumns>(slots,
                           [&](int half, int slot) { return of_rows[half].contains(rank_at(0, slot)); });
    } else {
      const int of_rows[] = {rank_at(0, 0), rank_at(1, 0)};
      hide_where<kColumns>(slots,
                           [&](int half, int slot) { return interval_at(0, slot).contains(of_rows[half]); });
    }
  }

  template <int kColumns, bool kTransposed>
  FOVEAL_DEVICE void hide_elements(VisibleSlots& slots, int head, TilePlace<kTransposed> place) const {
    const rules::Mask mask = mask_of(attention_, sequence_, head);
    const int last_query = sequence_.queries.length - 1;
    const int last_key = sequence_.keys.length - 1;
    hide_where<kColumns>(slots, [&](int half, int slot) {
      return mask.hides(kByElement, lesser(query_in(place.query(half, slot)), last_query),
                        lesser(place.key(half, slot), last_key));
    });
  }

  template <int kColumns, class IsHidden>
  FOVEAL_DEVICE static void hide_where(VisibleSlots& slots, IsHidden is_hidden) {
    u32 shown[2] = {};
    // Registers are scarce here, so only a few loads may be in flight.
#pragma unroll 4
    for (int slot = 0; slot < Accumulator<kColumns>::kSlots; ++slot) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) shown[half] |= (is_hidden(half, slot) ? 0U : 1U) << slot;
    }
    slots.rows[0] &= shown[0];
    slots.rows[1] &= shown[1];
  }

  const Attention& attention_;
  const rules::Sequence& sequence_;
};

}  // namespace foveal
