// Reads the bits that passes/classify_dense.cuh has packed from a dense mask.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/visible_slots.cuh"

namespace foveal {

/// A function from a tile's first column to the visible slots of this thread's rows.
template <class Config, int kColumns, bool kTransposed>
class PackedMask {
 public:
  FOVEAL_DEVICE PackedMask(const MaskTables& tables, const rules::Sequence& sequence, int head, u32 row)
      : strides_(tables.classes.strides),
        first_(
            tables.visible_slots,
            strides_.offset(sequence, head) + row / kTileRows * (kTransposed ? strides_.key : strides_.query),
            row) {}

  [[nodiscard]] FOVEAL_DEVICE VisibleSlots operator()(u32 column) const {
    const VisibleSlots slots =
        first_.read(column / kTileColumns * (kTransposed ? strides_.query : strides_.key));
    // A warp may have only some of a tile's queries.
    const u32 skipped = kTransposed && kColumns < kTileColumns ? column % kTileColumns / 4 : 0;
    return {{slots.rows[0] >> skipped, slots.rows[1] >> skipped}};
  }

 private:
  static constexpr u32 kTileRows = kTransposed ? Config::kTileKeys : Config::kTileQueries;
  static constexpr u32 kTileColumns = kTransposed ? Config::kTileQueries : Config::kTileKeys;

  const rules::BroadcastStrides& strides_;
  PackedSlots<Config> first_;
};

}  // namespace foveal
