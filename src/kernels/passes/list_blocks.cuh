// Turns a mask's lists of blocks into TileLists, in time linear in their entries. A tile of queries reads its
// blocks' lists. For tiles of keys, LinkBlocks first transposes them.
#pragma once

#include "kernels/passes/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/scores/cells.cuh"

namespace foveal::passes {

/// The lanes share a row's entries, and call visit(block of keys, slot in both lists, whether it is whole).
template <class Visit>
FOVEAL_DEVICE void for_each_entry(const rules::BlockLists& lists, const rules::Sequence& sequence,
                                  rules::BlockRow row, Visit visit) {
  const int blocks = ceil_div<int>(sequence.keys.length, lists.grid.keys);
  const auto read = [&](const rules::BlockList& list, int first_slot, bool whole) {
    FOVEAL_NO_UNROLL
    for (int slot = ptx::lane(), length = list.length(row); slot < length; slot += ptx::kWarpSize) {
      if (const int block = list.block(row, slot, blocks); block >= 0) visit(block, first_slot + slot, whole);
    }
  };
  read(lists.partial, 0, false);
  read(lists.whole, lists.partial.slots, true);
}

/// The first of a block of keys' chains.
FOVEAL_DEVICE int* chains_of(const ListBlocksParams& params, const rules::Sequence& sequence, int block,
                             int list_head) {
  const Attention& attention = params.attention;
  const i64 first = TileNumbers{attention.mask.block_lists.grid.keys}.first(
      attention.sequences.keys, sequence.batch, sequence.keys.start);
  return params.chains +
         ((first + block) * attention.mask_tables.lists.heads + list_head) * BlockLink::kChains;
}

/// Links each entry into a chain of the block that it names. One warp takes one row.
template <class /*EmptyConfig*/>
struct LinkBlocks {
  using Params = ListBlocksParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const rules::Sequences& sequences = params.attention.sequences;
    const rules::BlockLists& lists = params.attention.mask.block_lists;
    const Divisor& members = params.attention.mask_tables.lists.members;
    const int index = ptx::block_index() * kWarps + ptx::warp_index();
    if (index >= params.block_rows) return;
    const NumberedTile row(sequences, sequences.queries, {lists.grid.queries},
                           params.attention.query_heads / lists.grid.heads_alike, index);
    if (!row.exists()) return;
    const int block_row = row.first_row / lists.grid.queries;
    const int source = block_row * members + row.head % members;
    for_each_entry(
        lists, row.sequence, {row.sequence.batch, row.head, block_row}, [&](int block, int slot, bool whole) {
          const int link = index * lists.slots() + slot;
          int* chain =
              chains_of(params, row.sequence, block, row.head / members) + source % BlockLink::kChains;
          params.links[link] = {atomicExch(chain, link + 1), whole ? ~source : source};
        });
  }
};

/// One warp makes one list. It sorts by marking cells in a window of positions in shared memory.
template <class /*EmptyConfig*/>
class ListBlocks {
 public:
  using Params = ListBlocksParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    __shared__ u32 windows[kWarps][kWindow / 4];
    ptx::follow_previous_kernel();
    const rules::Sequences& sequences = params.attention.sequences;
    const TileLists& lists = params.attention.mask_tables.lists;
    const int index = ptx::block_index() * kWarps + ptx::warp_index();
    if (index >= params.list_count) return;
    const NumberedTile tile(sequences, params.owns_keys ? sequences.keys : sequences.queries, lists.numbers,
                            lists.heads, index);
    if (!tile.exists()) return;
    const Interval run = ListBlocks(params, tile, windows[ptx::warp_index()]).write(index);
    if (ptx::lane() == 0) lists.runs[index] = run;
  }

 private:
  static constexpr int kWindow = 4096;
  static constexpr int kNone = 0x7fff'ffff;

  FOVEAL_DEVICE ListBlocks(const Params& params, const NumberedTile& tile, u32* window)
      : params_(params), tile_(tile), window_(window) {}

  FOVEAL_DEVICE static int min_in_warp(int value) { return ~ptx::max_in_warp(~value); }

  [[nodiscard]] FOVEAL_DEVICE Interval write(int index) const {
    int count = 0;
    int lowest = kNone;
    int highest = -1;
    for_each_tile([&](int position, BlockCells /*cells*/) {
      ++count, lowest = lesser(lowest, position), highest = greater(highest, position);
    });
    lowest = min_in_warp(lowest), highest = ptx::max_in_warp(highest);
    if (highest < 0) return {};
    const int room = lesser(ptx::sum_in_warp(count), highest - lowest + 1);
    const int first = params_.owns_keys
                          ? ptx::value_of_lane(ptx::lane() == 0 ? atomicAdd(params_.taken, room) : 0, 0)
                          : index * (params_.room / params_.list_count);
    // Only sequences that overlap, which is the caller's fault, can run out.
    if (first < 0 || first > params_.room - room) return {};
    Interval run{first, first};
    while (lowest != kNone) lowest = write_window({lowest, lesser(lowest + kWindow, highest + 1)}, run);
    return run;
  }

  /// Extends the run by these positions, and returns the next one in use.
  FOVEAL_DEVICE int write_window(Interval positions, Interval& run) const {
    for (int word = ptx::lane(); 4 * word < positions.size(); word += ptx::kWarpSize) window_[word] = 0;
    ptx::sync_warp();
    int next = kNone;
    for_each_tile([&](int position, BlockCells cells) {
      const int byte = position - positions.begin;
      if (positions.contains(position)) atomicOr(&window_[byte / 4], cells.bits << byte % 4 * 8);
      if (position >= positions.end) next = lesser(next, position);
    });
    ptx::sync_warp();
    FOVEAL_NO_UNROLL
    for (int first = 0; first < positions.size(); first += ptx::kWarpSize) {
      const int byte = first + ptx::lane();
      const u32 cells = byte < positions.size() ? window_[byte / 4] >> byte % 4 * 8 & 0xff : 0;
      const u32 lanes = ptx::lanes_where(cells != 0);
      if (cells != 0)
        lists_.tiles[run.end + ptx::count_bits(lanes & ptx::low_bits(ptx::lane()))] = {positions.begin + byte,
                                                                                       cells};
      run.end += ptx::count_bits(lanes);
    }
    ptx::sync_warp();
    return min_in_warp(next);
  }

  /// The lanes share the visible blocks, and call visit(position, cells) for each streamed tile that one
  /// meets.
  template <class Visit>
  FOVEAL_DEVICE void for_each_tile(Visit visit) const {
    const bool owns_keys = params_.owns_keys;
    const rules::BlockGrid& grid = params_.attention.mask.block_lists.grid;
    const rules::Sequence& sequence = tile_.sequence;
    const int owned_block = owns_keys ? grid.keys : grid.queries;
    const int streamed_block = owns_keys ? grid.queries : grid.keys;
    const auto [tile_rows, packed_heads] = lists_.numbers;
    const int end = lesser((tile_.first_row + tile_rows - 1) / packed_heads + 1,
                           (owns_keys ? sequence.keys : sequence.queries).length);
    FOVEAL_NO_UNROLL
    for (int first = tile_.first_row / packed_heads; first < end; first = round_up(first + 1, owned_block)) {
      const Interval owned{first, lesser(round_up(first + 1, owned_block), end)};
      for_each_block(first / owned_block, [&](int block, int member, bool whole) {
        const int last =
            lesser((block + 1) * streamed_block, (owns_keys ? sequence.queries : sequence.keys).length);
        FOVEAL_NO_UNROLL
        for (Interval part{0, block * streamed_block}; part.end < last;) {
          const int tile = part.end / params_.streamed_rows;
          part = {part.end, lesser((tile + 1) * params_.streamed_rows, last)};
          visit(tile * lists_.members + member,
                BlockCells::of(owns_keys ? cells_of(part, owned) : cells_of(owned, part), whole));
        }
      });
    }
  }

  /// The same with visit(block of the other side, member, whether it is whole), for one owned block.
  template <class Visit>
  FOVEAL_DEVICE void for_each_block(int owned_block, Visit visit) const {
    if (!params_.owns_keys) {
      return for_each_entry(params_.attention.mask.block_lists, tile_.sequence,
                            {tile_.sequence.batch, tile_.head, owned_block},
                            [&](int block, int /*slot*/, bool whole) { visit(block, 0, whole); });
    }
    static_assert(BlockLink::kChains == ptx::kWarpSize);
    FOVEAL_NO_UNROLL
    for (BlockLink link{chains_of(params_, tile_.sequence, owned_block, tile_.head)[ptx::lane()], 0};
         link.next != 0;) {
      link = params_.links[link.next - 1];
      const int source = link.source < 0 ? ~link.source : link.source;
      visit(source / lists_.members, source % lists_.members, link.source < 0);
    }
  }

  const Params& params_;
  const NumberedTile& tile_;
  u32* window_;
  const TileLists& lists_ = params_.attention.mask_tables.lists;
};

}  // namespace foveal::passes
