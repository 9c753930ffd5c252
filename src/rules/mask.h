// Whether (sequence, head, query, key) is visible, under all of a call's masks. Positions count from the
// sequence's start.
//
// A back end may know a faster test for one kind of mask, and how it classifies whole tiles. For every other
// kind, it counts all tiles as partial and asks here about each element.
#pragma once

#include "rules/band.h"
#include "rules/block_mask.h"
#include "rules/broadcast.h"
#include "rules/column_mask.h"
#include "rules/features.h"

namespace foveal::rules {

/// One byte for each pair, which is 0 if the pair is hidden.
struct DenseMask {
  const unsigned char* flags = nullptr;
  BroadcastStrides strides{};
};

/// The data behind kMaskKinds.
struct MaskTerms {
  Band band{};
  ColumnMask columns{};
  DenseMask dense{};
  BlockLists block_lists{};
  BlockClasses block_classes{};
};

/// The kinds whose tiles the back ends classify.
inline constexpr Features kClassifiedMasks =
    Features::band | Features::column_mask | Features::query_ranks | Features::dense_mask | kBlockMasks;

class Mask {
 public:
  FOVEAL_PORTABLE Mask(const MaskTerms& terms, const Origin& origin, const Sequence& sequence, int head,
                       int query_heads)
      : terms_(terms), origin_(origin), sequence_(sequence), head_(head), query_heads_(query_heads) {}

  /// Whether a mask among `kinds` hides the pair, which lies inside the sequence. The band is not asked,
  /// since it gives whole intervals; see BandMask. Nor is the mask function; see `asks_function`.
  [[nodiscard]] FOVEAL_PORTABLE bool hides(Features kinds, int query, int key) const {
    bool hidden = class_of_block(kinds, query, key) == TileClass::hidden;
    if (has_any(kinds, Features::dense_mask)) {
      const BroadcastStrides& strides = terms_.dense.strides;
      const unsigned char* flags = terms_.dense.flags + strides.offset(sequence_, head_);
      hidden |= flags[query * strides.query + key * strides.key] == 0;
    }
    if (has_any(kinds, Features::column_mask)) {
      const int mask_head = head_ / (query_heads_ / terms_.columns.heads);
      const int rank =
          has_any(kinds, Features::query_ranks) ? terms_.columns.ranks.of(sequence_.batch, query) : query;
      hidden |= terms_.columns.hidden(origin_, sequence_.batch, mask_head, key).hides(rank);
    }
    return hidden;
  }

  /// Whether the pair is visible only if the mask function says so. Each back end evaluates that in its own
  /// way.
  [[nodiscard]] FOVEAL_PORTABLE bool asks_function(Features kinds, int query, int key) const {
    return has_any(kinds, Features::mask_function) && class_of_block(kinds, query, key) == TileClass::partial;
  }

 private:
  [[nodiscard]] FOVEAL_PORTABLE TileClass class_of_block(Features kinds, int query, int key) const {
    if (has_any(kinds, Features::block_lists)) return terms_.block_lists.of(sequence_, head_, query, key);
    if (has_any(kinds, Features::block_classes)) return terms_.block_classes.of(sequence_, head_, query, key);
    return TileClass::partial;
  }

  const MaskTerms& terms_;
  const Origin& origin_;
  const Sequence& sequence_;
  int head_;
  int query_heads_;
};

}  // namespace foveal::rules
