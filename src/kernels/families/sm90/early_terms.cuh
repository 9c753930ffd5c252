// A warp's reads of shared memory queue behind the products that it has started. P = exp(S - LSE) can run
// under a product only if the LSEs were read before that product began.
#pragma once

#include "kernels/backward/probabilities.cuh"

namespace foveal::sm90 {

/// ColumnTerms that, if kEarly, takes its scaled LSEs into registers at once.
template <int kQueries, bool kEarly>
class EarlyTerms : public ColumnTerms<kQueries> {
 public:
  FOVEAL_DEVICE explicit EarlyTerms(const QueryTerms<kQueries>& terms) : ColumnTerms<kQueries>(terms) {
    if constexpr (kEarly) {
      FOVEAL_UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        scaled_lse_[slot] = ColumnTerms<kQueries>::scaled_lse(0, slot);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE float scaled_lse(int half, int slot) const {
    return kEarly ? scaled_lse_[slot] : ColumnTerms<kQueries>::scaled_lse(half, slot);
  }

 private:
  static constexpr int kSlots = Accumulator<kQueries>::kSlots;

  float scaled_lse_[kSlots] = {};
};

}  // namespace foveal::sm90
