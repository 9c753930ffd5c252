// A column mask's entries for the keys of each stage. They arrive with the keys, and most tiles then need no
// element test: a draft tree hides none but its own keys.
#pragma once

#include "kernels/ptx/streaming.cuh"
#include "kernels/scores/attention.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal::decode {

/// Lives in shared memory. The heads of a tile must have the same mask.
template <class Config>
class StagedColumns {
 public:
  /// Each lane has a key, which becomes that row of the stage. All lanes take part.
  FOVEAL_DEVICE void load(const Attention& attention, const rules::Sequence& sequence, int head, int key,
                          bool in_use, int stage, int row) {
    const rules::ColumnMask& mask = attention.mask.columns;
    const int mask_head = mask.heads == 1 ? 0 : head / (attention.query_heads / mask.heads);
    rules::HiddenQueries hidden;
    if (in_use) {
      hidden = mask.hidden(attention.sequences.origin, sequence.batch, mask_head, key);
      // The next step's loads wait for its entry.
      ptx::prefetch(mask.address(sequence.batch, mask_head, lesser(key + Config::kTileKeys, mask.keys - 1)));
    }
    const Interval ranks = ranks_around<Config>(attention, sequence, {0, sequence.queries.length});
    const bool hides =
        ptx::any_lane(rules::ColumnBounds::of(hidden).classify(ranks) != rules::TileClass::whole);
    if (ptx::lane() < Config::kTileKeys / Config::kWarps) hidden_[stage][row] = hidden;
    if (ptx::lane() == 0) hides_[stage][ptx::thread_index() / ptx::kWarpSize] = hides;
  }

  /// For the keys from `first_row` of a stage. `ranks` are those of this thread's two queries.
  template <int kKeys>
  FOVEAL_DEVICE void hide(Accumulator<kKeys>& logits, const int (&ranks)[2], int stage, int first_row) const {
    bool any = false;
    FOVEAL_UNROLL
    for (const bool hides : hides_[stage]) any |= hides;
    if (!any) return;
    logits.for_each([&](float& logit, int half, int slot) {
      const rules::HiddenQueries hidden = hidden_[stage][first_row + column_of(slot)];
      if (hidden.hides(ranks[half])) logit = -ptx::infinity();
    });
  }

 private:
  rules::HiddenQueries hidden_[Config::kStages][Config::kTileKeys];
  /// Whether any of the keys that each warp loaded is hidden from some query.
  bool hides_[Config::kStages][Config::kWarps];
};

}  // namespace foveal::decode
