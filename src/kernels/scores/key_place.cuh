// Where one key lies in k and v, for the loaders that gather.
#pragma once

#include "kernels/ptx/thread.cuh"
#include "kernels/scores/attention.h"

namespace foveal {

template <bool kPaged>
class KeyPlace {
 public:
  KeyPlace() = default;
  FOVEAL_DEVICE explicit KeyPlace(rules::PagedRow place) : place_(place) {}

  /// A key that is not `in_use` may hold NaN. Its table entry may not exist, so the first is read in vain:
  /// with no branch, several lookups can be in flight.
  FOVEAL_DEVICE KeyPlace(const Attention& attention, const rules::Sequence& sequence, int key, bool in_use) {
    const int row = in_use ? sequence.keys.start + key : 0;
    place_.row = row;
    int page = 0;
    if constexpr (kPaged) {
      page = attention.pages.page(sequence.batch, row / attention.page_size);
      place_.row = row % attention.page_size;
    }
    place_.page = in_use ? page : -1;
  }

  /// False too if the table names no page for it.
  [[nodiscard]] FOVEAL_DEVICE bool exists() const { return place_.exists(); }
  [[nodiscard]] FOVEAL_DEVICE rules::PagedRow paged() const { return place_; }

  /// Null unless it exists.
  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE const Element* in(const Rows& tensor, const rules::Sequence& sequence,
                                                int key_head) const {
    const Element* row =
        tensor.row<Element>(kPaged ? rules::Sequence{.outer = place_.page} : sequence, key_head, place_.row);
    return exists() ? row : nullptr;
  }

 private:
  rules::PagedRow place_{};
};

}  // namespace foveal
