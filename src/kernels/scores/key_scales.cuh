// An fp8 cache's scale for each key of a tile.
#pragma once

#include "kernels/ptx/async_copy.cuh"
#include "kernels/scores/key_place.cuh"
#include "kernels/tiles/fragment.cuh"

namespace foveal {

/// 1 if there are no `scales`, or no such key.
template <bool kPaged>
FOVEAL_DEVICE float token_scale(const Rows& scales, const KeyPlace<kPaged>& place,
                                const rules::Sequence& sequence, int key_head) {
  return scales.data != nullptr && place.exists() ? *place.template in<float>(scales, sequence, key_head) : 1;
}

/// Lives in shared memory. K's scales multiply the dot products, in fp32. Rounding a scaled K to 16 bits
/// would put its error into an exponent.
template <int kKeys>
struct KeyScales {
  float values[kKeys];

  /// Begins copying the scale of a row's key. It is 1 if there are no `scales`.
  template <bool kPaged>
  FOVEAL_DEVICE void load(int row, const Rows& scales, const KeyPlace<kPaged>& place,
                          const rules::Sequence& sequence, int key_head) {
    if (scales.data == nullptr) {
      values[row] = 1;
    } else {
      ptx::copy_piece_or_zeros<4>(ptx::shared_address(&values[row]),
                                  place.template in<float>(scales, sequence, key_head), place.exists());
    }
  }

  /// For the keys from `first_row` on.
  template <int kColumns>
  FOVEAL_DEVICE void apply(Accumulator<kColumns>& dots, int first_row = 0) const {
    dots.for_each([&](float& dot, int /*half*/, int slot) {
      dot = ptx::rounded_product(dot, values[first_row + column_of(slot)]);
    });
  }
};

}  // namespace foveal
