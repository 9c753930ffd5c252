// How the work of a batch is shared out. The steps of all row tiles are laid end to end on one line, and each
// team takes an equal stretch of it, whatever the lengths are. A team's blocks read the same keys of
// different heads at the same time, which keeps their reads close together in memory.
#pragma once

#include "kernels/decode/params.h"

namespace foveal::decode {

/// Whether a batch needs no index arrays but the two that engines use.
FOVEAL_PORTABLE bool is_plain(const rules::Sequences& sequences) {
  return !sequences.queries.lengths.given() && !sequences.keys.packed() && !sequences.keys.starts.given() &&
         sequences.bottom_right && sequences.inner_size == 1;
}

/// All that comes before the first load adds to a call's time, so a plain batch shows the compiler what it
/// lacks.
template <class Config>
FOVEAL_PORTABLE rules::Sequence sequence_at(const rules::Sequences& sequences, int batch) {
  if constexpr (!Config::kPlainBatch) return sequences[batch];
  const rules::Layout& queries = sequences.queries;
  const rules::Layout& keys = sequences.keys;
  return rules::Sequences{
      .queries = {.boundaries = queries.boundaries, .rows = queries.rows, .longest = queries.longest},
      .keys = {.lengths = keys.lengths, .rows = keys.rows, .longest = keys.longest}}[batch];
}

/// Some keys for one tile of rows.
struct Piece {
  /// Steps begin on a multiple of this, as dropout's words do.
  static constexpr int kKeyAlignment = 16;

  Split split{};
  Interval keys{};

  [[nodiscard]] FOVEAL_PORTABLE int first_key() const { return keys.begin / kKeyAlignment * kKeyAlignment; }

  [[nodiscard]] FOVEAL_PORTABLE int steps(int tile_keys) const {
    return keys.size() == 0 ? 0 : ceil_div(keys.end - first_key(), tile_keys);
  }
};

/// The stretch of the line that a team takes.
struct Share {
  int team = 0;
  i64 length = 0;

  FOVEAL_PORTABLE Share(const Deal& deal, int team, i64 line_length)
      : team(team), length(greater<i64>(ceil_div<i64>(line_length, deal.teams), deal.least_share)) {}

  [[nodiscard]] FOVEAL_PORTABLE i64 begin() const { return team * length; }
  [[nodiscard]] FOVEAL_PORTABLE i64 end() const { return begin() + length; }
};

/// The keys of a part under `batch_invariant`, if the sequence is not too long for the most parts allowed.
inline constexpr int kInvariantPartKeys = 512;
inline constexpr int kMostInvariantParts = 32;

/// The work of one sequence.
template <class Config>
class Demand {
 public:
  FOVEAL_PORTABLE Demand(const Attention& attention, const Deal& deal, const rules::Sequence& sequence)
      : deal_(deal),
        band_(band_of<Config>(attention, sequence)),
        batch_(sequence.batch),
        rows_(deal.query_counts.contains(sequence.queries.length) ? sequence.queries.length * deal.group_size
                                                                  : 0),
        whole_{.keys = rows_ == 0 ? Interval{} : keys_seen(0, sequence.queries.length - 1)},
        steps_(whole_.steps(Config::kTileKeys)) {}

  /// The room that it takes on the line.
  [[nodiscard]] FOVEAL_PORTABLE i64 length() const { return steps_ == 0 ? 0 : i64{row_tiles()} * pitch(); }

  /// A sequence that sees no key takes no room, but its results must be written, so such go round the teams.
  [[nodiscard]] FOVEAL_PORTABLE bool concerns(const Share& share, i64 start) const {
    if (steps_ == 0) return rows_ > 0 && batch_ % deal_.teams == share.team;
    return start < share.end() && share.begin() < start + length();
  }

  /// Calls visit(piece) for each of a share's pieces. The sequence lies at `start` and concerns the share.
  template <class Visit>
  FOVEAL_PORTABLE void for_each_piece(const Share& share, i64 start, Visit visit) const {
    const int reach = greater(steps_, 1);
    const i64 begin = steps_ == 0 ? 0 : share.begin() - start;
    const i64 end = steps_ == 0 ? row_tiles() * i64{pitch()} : share.end() - start;
    for (int turn = begin <= 0 ? 0 : static_cast<int>(begin / pitch());
         turn < row_tiles() && i64{turn} * pitch() < end; ++turn) {
      const i64 at = i64{turn} * pitch();
      const Interval mine{static_cast<int>(clamped<i64>(begin - at, 0, reach)),
                          static_cast<int>(lesser<i64>(end - at, reach))};
      // Under a causal mask the later tiles cost more, so the two ends take turns.
      const int first_row = (turn % 2 == 0 ? turn / 2 : row_tiles() - 1 - turn / 2) * Config::kTileRows;
      if constexpr (Config::kInvariant) {
        // Each part goes to the share in which it starts.
        const int size = invariant_part_steps();
        for (int part = ceil_div(mine.begin, size); part * size < mine.end; ++part) {
          visit(piece(invariant_split(part), first_row, {part * size, (part + 1) * size}));
        }
      } else if (mine.size() > 0) {
        visit(piece(shared_split(share, start + at), first_row, mine));
      }
    }
  }

  [[nodiscard]] FOVEAL_PORTABLE Split invariant_split(int part) const {
    const int slot = batch_ * deal_.invariant_parts;
    return {.batch = batch_,
            .part = part,
            .parts = ceil_div(steps_, invariant_part_steps()),
            .first_slot = slot,
            .base_slot = slot};
  }

 private:
  /// Starting on a tile of rows costs about as much as a step.
  [[nodiscard]] FOVEAL_PORTABLE int pitch() const { return steps_ + 1; }
  [[nodiscard]] FOVEAL_PORTABLE int row_tiles() const { return ceil_div(rows_, Config::kTileRows); }

  [[nodiscard]] FOVEAL_PORTABLE Interval keys_seen(int first_query, int last_query) const {
    return {band_.keys_of(first_query).begin, band_.keys_of(last_query).end};
  }

  /// There are slots for only one tile of rows in each sequence.
  [[nodiscard]] FOVEAL_PORTABLE int invariant_part_steps() const {
    if (row_tiles() > 1) return greater(steps_, 1);
    return greater(kInvariantPartKeys / Config::kTileKeys, ceil_div(steps_, deal_.invariant_parts));
  }

  /// A team may continue one tile from the team before it and leave one unfinished, so it has two slots.
  [[nodiscard]] FOVEAL_PORTABLE Split shared_split(const Share& share, i64 tile_start) const {
    if (steps_ == 0) return {.batch = batch_};
    const auto first_team = static_cast<int>(tile_start / share.length);
    const auto last_team = static_cast<int>((tile_start + steps_ - 1) / share.length);
    return {.batch = batch_,
            .part = share.team - first_team,
            .parts = last_team - first_team + 1,
            .first_slot = deal_.teams + first_team,
            .base_slot = first_team};
  }

  [[nodiscard]] FOVEAL_PORTABLE Piece piece(Split split, int first_row, Interval steps) const {
    split.first_row = first_row;
    const int last_row = lesser(first_row + Config::kTileRows, rows_) - 1;
    const Interval seen =
        row_tiles() == 1 ? whole_.keys : keys_seen(first_row / deal_.group_size, last_row / deal_.group_size);
    return {split,
            {greater(seen.begin, whole_.first_key() + steps.begin * Config::kTileKeys),
             lesser(seen.end, whole_.first_key() + steps.end * Config::kTileKeys)}};
  }

  const Deal& deal_;
  rules::BandMask band_;
  int batch_;
  int rows_;
  Piece whole_;
  int steps_;
};

}  // namespace foveal::decode
