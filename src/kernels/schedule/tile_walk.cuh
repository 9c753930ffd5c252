// The tiles that one item of work streams. A warp classifies 32 candidates at a time, so hidden tiles cost
// next to nothing. The candidates are the band's tiles, or those that a mask's lists of blocks name.
#pragma once

#include "kernels/schedule/chunks.h"
#include "kernels/schedule/schedule.h"
#include "kernels/scores/mask.cuh"

namespace foveal {

/// Config::kOwnsKeys tells which side is streamed. Tiles come last to first: near keys tend to score highest,
/// so the softmax settles early, and blocks that own neighbouring keys meet the same queries in L2.
template <class Config>
class TileWalk {
 public:
  static constexpr int kOwnedRows = Config::kOwnsKeys ? Config::kTileKeys : Config::kTileQueries;

  FOVEAL_DEVICE TileWalk(const Attention& attention, const Work& work)
      : attention_(attention),
        work_(work),
        mask_(attention, work.sequence),
        heads_(Config::kOwnsKeys ? attention.group_size : 1) {
    const rules::BandMask band = mask_.band();
    const Interval owned = mask_.queries_in({work.first_row, work.first_row + kOwnedRows});
    range_ =
        Config::kOwnsKeys ? band.query_tiles(owned, kStreamedRows) : band.key_tiles(owned, kStreamedRows);
    if (kListed && work.exists()) listed_ = lists_.run(own_number(lists_.numbers), work.head * heads_);
    if constexpr (Config::kChunks) {
      static_assert(!Config::kOwnsKeys && !TileMask<Config>::kSparse);
      if (work.part.count == 1) return;
      constexpr Chunks kChunks(kStreamedRows);
      const int chunk = kChunks.of_keys(band.keys_in_use()).begin + work.part.index;
      range_.tiles = {greater(range_.tiles.begin, kChunks.first_tile(chunk)),
                      lesser(range_.tiles.end, kChunks.first_tile(chunk + 1))};
    }
  }

  /// Which of the candidates are this work's. A part that is a chunk has only its own.
  [[nodiscard]] FOVEAL_DEVICE static Part share_of(const Work& work) {
    return Config::kChunks ? Part{} : work.part;
  }

  /// All of them are steps unless the mask is sparse.
  [[nodiscard]] FOVEAL_DEVICE int candidates() const {
    return (kListed ? listed_.size() : range_.steps()) * repeats();
  }

  /// The steps of this work's part that come before the first in which some of these owned rows see a key.
  [[nodiscard]] FOVEAL_DEVICE int steps_before(Interval rows) const {
    static_assert(!Config::kOwnsKeys && !TileMask<Config>::kSparse && !Config::kChunks);
    const rules::TileRange seen = mask_.band().key_tiles(mask_.queries_in(rows), kStreamedRows);
    const int unseen = seen.steps() > 0 ? range_.tiles.end - seen.tiles.end : range_.steps();
    return work_.part.count == 1 ? unseen : steps_of_part(unseen, work_.part.index, work_.part.count);
  }

  [[nodiscard]] FOVEAL_DEVICE CountedTile count_steps() const {
    CountedTile tile{.batch = work_.sequence.batch, .first_row = work_.first_row};
    for (int first = 0; work_.exists() && first < candidates(); first += ptx::kWarpSize) {
      if (tile.steps == 0) tile.hidden_candidates = first;
      Step step{};
      tile.steps += ptx::count_bits(ptx::lanes_where(examine(first + ptx::lane(), step)));
    }
    return tile;
  }

  /// Calls visit(step, index) in all lanes, for the steps of this work's part.
  template <class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) const {
    constexpr bool kSparse = TileMask<Config>::kSparse;
    const Part part = share_of(work_);
    // Where every candidate is a step, a part looks only at its own.
    const int stride = kSparse ? 1 : part.count;
    int index = 0;
    int passed = 0;
    int asked = 0;
    FOVEAL_NO_UNROLL
    for (int first = kSparse ? work_.hidden_candidates : part.index; index < work_.steps;
         first += ptx::kWarpSize * stride) {
      Step own{};
      const bool visited = examine(first + ptx::lane() * stride, own);
      if constexpr (Config::kPacksFunction) place_function_step(visited, own, asked);
      u32 left = ptx::lanes_where(visited);
      if (kSparse && part.count > 1) {
        const int number = passed + ptx::count_bits(left & ptx::low_bits(ptx::lane()));
        passed += ptx::count_bits(left);
        left = ptx::lanes_where(visited && number % part.count == part.index);
      }
      FOVEAL_NO_UNROLL
      for (; left != 0; left &= left - 1) {
        const int lane = ptx::first_lane(left);
        visit(Step{ptx::value_of_lane(own.first_row, lane), ptx::value_of_lane(own.head, lane),
                   ptx::value_of_lane(own.tests, lane)},
              index++);
      }
    }
  }

  /// Describes a candidate, and tells whether it is to be visited.
  FOVEAL_DEVICE bool examine(int candidate, Step& step) const {
    if (candidate >= candidates()) return false;
    int in_range = range_.steps() - 1 - candidate / repeats();
    int head = work_.head * heads_ + candidate % repeats();
    BlockCells cells;
    if constexpr (kListed) {
      const ListedTile listed = lists_.tiles[listed_.end - 1 - candidate / repeats()];
      const int named = Config::kOwnsKeys ? listed.position / lists_.members : listed.position;
      if (!range_.tiles.contains(named)) return false;
      in_range = named - range_.tiles.begin;
      if constexpr (Config::kOwnsKeys) head += listed.position % lists_.members;
      cells = {listed.cells};
    }
    const int tile = range_.tile(in_range);
    const int owned_tile = work_.first_row / kOwnedRows;
    const auto [hidden, tests] = Config::kOwnsKeys ? mask_.classify(head, tile, owned_tile, cells)
                                                   : mask_.classify(head, owned_tile, tile, cells);
    step = {tile * kStreamedRows, head, tests | (range_.partial(in_range) ? kBandTest : 0)};
    return !hidden;
  }

 private:
  static constexpr int kStreamedRows = Config::kOwnsKeys ? Config::kTileQueries : Config::kTileKeys;

  static constexpr bool kListed = TileMask<Config>::kListsBlocks;

  /// The heads for which each tile is a candidate.
  [[nodiscard]] FOVEAL_DEVICE int repeats() const {
    return kListed && Config::kOwnsKeys ? heads_ / lists_.members : heads_;
  }

  /// Gives a step that asks the mask function its place in FunctionSteps, if its tile has room. `asked`
  /// counts such steps. All lanes take part.
  FOVEAL_DEVICE void place_function_step(bool visited, Step& step, int& asked) const {
    const FunctionSteps& steps = attention_.mask_tables.function_steps;
    const bool asks = visited && asks_function(step.tests);
    const u32 lanes = ptx::lanes_where(asks);
    const int number = (asked + ptx::count_bits(lanes & ptx::low_bits(ptx::lane()))) / heads_;
    asked += ptx::count_bits(lanes);
    if (asks && number < steps.of_tile)
      step.tests |= (static_cast<int>(own_number(steps.numbers)) * steps.of_tile + number + 1) * kPackedStep;
  }

  [[nodiscard]] FOVEAL_DEVICE i64 own_number(const TileNumbers& numbers) const {
    const rules::Sequence& sequence = work_.sequence;
    return numbers.first(Config::kOwnsKeys ? attention_.sequences.keys : attention_.sequences.queries,
                         sequence.batch, (Config::kOwnsKeys ? sequence.keys : sequence.queries).start) +
           work_.first_row / kOwnedRows;
  }

  const Attention& attention_;
  const Work& work_;
  const TileLists& lists_ = attention_.mask_tables.lists;
  TileMask<Config> mask_;
  int heads_;
  rules::TileRange range_;
  Interval listed_{};
};

/// A block starts on the item of its own number, and claims the others. One thread asks.
FOVEAL_DEVICE int next_item(const Schedule& schedule, int item) {
  if (schedule.state == nullptr) return Schedule::dealt_after(item, ptx::block_count());
  ptx::await_previous_kernel();
  return ptx::block_count() + atomicAdd(&schedule.state->claimed, 1);
}

template <class Config>
FOVEAL_DEVICE int group_steps_of(const Schedule& schedule) {
  return Config::kRegular || Config::kListed ? 1 : schedule.group_steps;
}

/// A kernel has the code for one kind of schedule: a longer one starts later, even if the rest never runs.
template <class Config>
FOVEAL_DEVICE Work find_work(const Schedule& schedule, const Attention& attention, int item, int group_step) {
  constexpr bool kCounted = TileMask<Config>::kSparse;
  Work work = Config::kRegular
                  ? schedule.regular.work(
                        item, Config::kNamesKeys ? schedule.numbers.tile_rows : TileWalk<Config>::kOwnedRows)
                  : schedule.work(attention.sequences, item, group_step, Config::kListed, kCounted);
  if constexpr (Config::kPacksHeads) work.head *= attention.packed_heads;
  if constexpr (!kCounted && !Config::kNamesKeys) {
    work.steps = TileWalk<Config>(attention, work).candidates();
    if (!Config::kChunks && work.part.count > 1)
      work.steps = steps_of_part(work.steps, work.part.index, work.part.count);
  }
  const rules::BandMask band(attention.mask.band, work.sequence);
  work.keys_in_use = band.keys_in_use();
  if (Config::kNamesKeys && work.exists()) {
    const int query = work.first_row / attention.packed_heads;
    work.sequence.queries.length = query + 1;
    work.keys_in_use = band.keys_of(query);
  }
  if (work.exists() && work.part.count > 1) {
    ptx::await_previous_kernel();
    schedule.splitting.works[work.part.number] = work;
  }
  return work;
}

}  // namespace foveal
