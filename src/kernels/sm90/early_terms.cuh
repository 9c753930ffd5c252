// A warp's accesses to shared memory queue behind the products that it has started. What the exponentials
// need is therefore read before those, or they could not run under them.
#pragma once

#include "kernels/probabilities.cuh"

namespace foveal::sm90 {

/// ColumnTerms that, if kEarly, takes its shifts into registers at once.
template <int kQueries, bool kEarly>
class EarlyTerms : public ColumnTerms<kQueries> {
 public:
  FOVEAL_DEVICE explicit EarlyTerms(const QueryTerms<kQueries>& terms) : ColumnTerms<kQueries>(terms) {
    if constexpr (kEarly) {
      FOVEAL_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) shifts_[slot] = ColumnTerms<kQueries>::shift(0, slot);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE float shift(int half, int slot) const {
    return kEarly ? shifts_[slot] : ColumnTerms<kQueries>::shift(half, slot);
  }

 private:
  static constexpr int kSlots = Accumulator<kQueries>::kSlots;

  float shifts_[kSlots] = {};
};

}  // namespace foveal::sm90
