// The scales of fp8 queries, in a kernel that multiplies them as they are.
#pragma once

#include "kernels/scores/logits.cuh"
#include "kernels/tiles/query_rows.cuh"
#include "rules/query_scales.h"

namespace foveal {

/// For a thread's two rows. Where the softmax multiplies by k_scale anyway, it takes their size along for
/// free. Other queries have no scales, and cost nothing here.
template <class Config>
class RowScales {
 public:
  /// All lanes take part.
  FOVEAL_DEVICE RowScales(const rules::QueryScales& scales, const rules::Sequence& sequence,
                          const QueryRows<Config::kPacksHeads>& rows) {
    if constexpr (kGiven) {
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half)
        values_[half] = rows.exists(half) ? scales.at(sequence, rows.head(half), rows.tensor_row(half)) : 1;
      any_negative_ = ptx::any_lane(values_[0] < 0 || values_[1] < 0);
    }
  }

  /// Multiplies the dot products by what the softmax does not.
  template <int kColumns>
  FOVEAL_DEVICE void apply(Accumulator<kColumns>& dots) const {
    if constexpr (kGiven && kFoldsKeyScale<Config>) {
      if (any_negative_) dots.scale_rows({values_[0] < 0 ? -1.F : 1.F, values_[1] < 0 ? -1.F : 1.F});
    } else if constexpr (kGiven) {
      dots.scale_rows(values_);
    }
  }

  /// Among the warp's rows.
  [[nodiscard]] FOVEAL_DEVICE bool any_negative() const { return any_negative_; }

  /// What the softmax multiplies a row's logits by, given the head's `unit`.
  [[nodiscard]] FOVEAL_DEVICE float unit_of(int half, LogitUnit unit) const {
    return kFoldsKeyScale<Config> ? greater(unit.value * ptx::abs(values_[half]), kLeastUnit) : unit.value;
  }

 private:
  static constexpr bool kGiven = Fp8<typename Config::Element>;

  float values_[2] = {1, 1};
  bool any_negative_ = false;
};

}  // namespace foveal
