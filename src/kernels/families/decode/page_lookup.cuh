// Reads the page table a step ahead of the keys.
//
// An SM's loads return in order, so a lookup waits for all the copies that began before it. A step's entry is
// therefore asked for before the copies of the step before, and is not touched until it is needed.
#pragma once

#include "kernels/ptx/streaming.cuh"
#include "kernels/scores/key_place.cuh"

namespace foveal::decode {

/// Of one lane's key.
class PageLookup {
 public:
  /// A key that is not `in_use` may have no entry, so the first is read in vain.
  FOVEAL_DEVICE void begin(const Attention& attention, const rules::Sequence& sequence, int key,
                           bool in_use) {
    const int row = in_use ? sequence.keys.start + key : 0;
    row_ = row % attention.page_size;
    const rules::IndexArray& entries = attention.pages.entries;
    const i64 index = attention.pages.index(sequence.batch, row / attention.page_size);
    // By words, since even widening an int32 would wait for it.
    const u32* words = static_cast<const u32*>(entries.data) + (entries.is_int64 ? 2 * index : index);
    low_ = ptx::read_word<4>(words);
    if (entries.is_int64) high_ = ptx::read_word<4>(words + 1);
  }

  [[nodiscard]] FOVEAL_DEVICE KeyPlace<true> finish(const Attention& attention, bool in_use) const {
    u32 page = in_use ? attention.pages.checked(static_cast<i64>(u64{high_} << 32 | low_)) : -1;
    // Were this put off, the next entry would need other registers, and a move that waits for it.
    ptx::fence_operand(page);
    return KeyPlace<true>({static_cast<int>(page), row_});
  }

 private:
  u32 low_ = 0;
  u32 high_ = 0;
  int row_ = 0;
};

}  // namespace foveal::decode
