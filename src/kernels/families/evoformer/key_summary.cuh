// Looks at the key bias of one head of one sequence, for Hopper's kernels; see KeySummary.
#pragma once

#include "kernels/families/evoformer/params.h"
#include "kernels/tiles/fragment.cuh"

namespace foveal::evoformer {

template <class Config>
class KeySummariser {
 public:
  FOVEAL_DEVICE KeySummariser(const PackParams& params, const rules::Sequence& sequence, int head)
      : params_(params), sequence_(sequence), head_(head) {}

  /// All lanes take part.
  [[nodiscard]] FOVEAL_DEVICE KeySummary summarise() const {
    const int steps = params_.packed_key_bias.steps;
    const u64 all = KeySummary::all_steps(steps);
    if (params_.key_bias.data == nullptr) return {.live_steps = all};
    const auto* row = params_.key_bias.head<typename Config::KeyBias>(sequence_, head_);
    const auto bias = [&](int key) {
      return ptx::widen(row[lesser(key, params_.keys - 1) * params_.key_bias.strides.key]);
    };
    u64 masked_steps = 0;
    float highest_masked = -ptx::infinity();
    bool is_large = false;
    const float first_bias = bias(0);
    bool differs = false;
    for (int first = 0; first < steps; first += kTogether) {
      float highest[kTogether];
      FOVEAL_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const int key = (first + i) * kStepColumns + ptx::lane();
        const float two[] = {bias(key), bias(key + ptx::kWarpSize)};
        highest[i] = ptx::max_or_nan(two[0], two[1]);
        differs |= two[0] != first_bias || two[1] != first_bias;
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        is_large |= !(highest[i] <= kLargeBias);
        if (ptx::any_lane(!(highest[i] <= kMaskedBias))) continue;
        masked_steps |= all & u64{1} << (first + i);
        highest_masked = ptx::max(highest_masked, highest[i]);
      }
    }
    const bool is_extreme = masked_steps == all || ptx::any_lane(is_large);
    const bool skips = !is_extreme && masked_steps != 0 && are_dead(masked_steps, highest_masked);
    const bool is_common = masked_steps == all && first_bias > -ptx::infinity() && !ptx::any_lane(differs);
    return {.live_steps = skips ? all & ~masked_steps : all,
            .common_mask = is_common ? first_bias : 0,
            .is_extreme = is_extreme};
  }

 private:
  using Element = typename Config::Element;

  /// Loads that are under way at once.
  static constexpr int kTogether = 8;

  /// A mask is only a bias, which a large enough q . k would overcome. Each lane has its own part of `bias`.
  [[nodiscard]] FOVEAL_DEVICE bool are_dead(u64 steps, float bias) const {
    const int first_key = kStepColumns * ptx::lowest_bit(steps);
    const int end_key = lesser(kStepColumns * (ptx::highest_bit(steps) + 1), params_.keys);
    const float dot =
        params_.q.width * largest(params_.q, 0, params_.queries) * largest(params_.k, first_key, end_key);
    // Rows with a large pair bias or a huge LSE are dealt with apart. exp(-128) is 0.
    return !ptx::any_lane(!(bias + dot / params_.per_scale + kLargeBias < -kHugeScore - 128));
  }

  /// The largest magnitude in some rows, or NaN.
  [[nodiscard]] FOVEAL_DEVICE float largest(const Rows& tensor, int first_row, int end_row) const {
    const Element* channels =
        tensor.row<Element>(sequence_, head_, 0) + lesser(8 * lane_in_quad(), tensor.width - 8);
    u32 pair = 0;
    for (int first = first_row + row_in_warp(); first < end_row; first += 8 * kTogether) {
      FOVEAL_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const auto piece = *reinterpret_cast<const FourWords*>(channels + lesser(first + 8 * i, end_row - 1) *
                                                                              tensor.strides.row);
        FOVEAL_UNROLL
        for (const u32 word : piece.values) pair = ptx::larger_magnitudes(pair, word);
      }
    }
    return ptx::unpack<Element>(ptx::max_in_warp(static_cast<int>(greater(pair >> 16, pair & 0xffff))), 0);
  }

  const PackParams& params_;
  rules::Sequence sequence_;
  int head_;
};

}  // namespace foveal::evoformer
