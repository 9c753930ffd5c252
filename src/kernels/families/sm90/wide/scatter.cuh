// Under key_indices no block owns a key. Each step sums its keys' gradients over the block's heads,
//
//   dK += scale * dS^T Q      dV += P^T dO
//
// and adds them to fp32 rows by atomics, which limit the whole pass. Where V is part of K, one sum takes both
// and so halves them. The scale then cannot wait for the end: dS carries its mantissa, and P is divided by
// its power of two, which changes no digit.
#pragma once

#include "kernels/families/sm90/mma.cuh"
#include "kernels/families/sm90/wide/named_keys.cuh"

namespace foveal::sm90::wide {

/// For one step. Each of the two warpgroups takes every other panel of channels.
template <class Config>
class KeyScatter {
 public:
  FOVEAL_DEVICE KeyScatter(const BackwardParams& params, const Work& work, const NamedKeys& keys,
                           WarpCoords coords)
      : params_(params),
        work_(work),
        positions_{keys.positions[coords.row()], keys.positions[coords.row() + 8]} {}

  template <class Owned, class Handover>
  FOVEAL_DEVICE void add(const Owned& owned, const Handover& handover, int first_panel) const {
    const auto grad_s = columns_of(handover.weights);
    const auto p = columns_of(handover.p);
    const KeyGradients& sums = params_.key_gradients;
    int channel = first_panel * kChannels;
    FOVEAL_NO_UNROLL
    for (; channel < Config::kValueSize; channel += 2 * kChannels) {
      Panel panel;
      if constexpr (Config::kSumsGradV) {
        mma_async(panel, grad_s, columns_of(owned.of_scores, channel), p,
                  columns_of(owned.of_values, channel));
      } else {
        mma_async(panel, p, columns_of(owned.of_values, channel));  // P^T dO
      }
      add_panel(Config::kSumsGradV ? sums.k : sums.v, panel, channel);
    }
    FOVEAL_NO_UNROLL
    for (channel = Config::kSumsGradV ? channel : first_panel * kChannels; channel < Config::kHeadSize;
         channel += 2 * kChannels) {
      Panel panel;
      mma_async(panel, grad_s, columns_of(owned.of_scores, channel));  // dS^T Q
      add_panel(sums.k, panel, channel);
    }
  }

 private:
  static constexpr int kChannels = 64;
  using Panel = Accumulator<kChannels>;

  FOVEAL_DEVICE void add_panel(const Rows& sums, Panel& panel, int first_channel) const {
    const rules::Sequence& sequence = work_.sequence;
    const int key_head = work_.head / params_.attention.group_size;
    // Neighbouring lanes trade pairs, so that each has four adjacent channels out of every 16.
    const bool odd = lane_in_quad() % 2 != 0;
    const int own_channel = first_channel + (odd ? 8 : 0) + lane_in_quad() / 2 * 4;
    mma_wait(panel);
    panel.scale(params_.scale_power);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* row = sums.row<float>(sequence, key_head, sequence.keys.start + positions_[half]) + own_channel;
      FOVEAL_UNROLL
      for (int slot = 0; slot < Panel::kSlots; slot += 4) {
        float four[4];
        FOVEAL_UNROLL
        for (int i = 0; i < 2; ++i) {
          const float first = panel(half, slot + i);
          const float second = panel(half, slot + 2 + i);
          const float received = ptx::exchange(odd ? first : second, 1);
          four[i] = odd ? received : first, four[2 + i] = odd ? second : received;
        }
        if (positions_[half] >= 0 && own_channel + 4 * slot < sums.width)
          ptx::add_four_to_global(row + i64{4} * slot, four);
      }
    }
  }

  const BackwardParams& params_;
  const Work& work_;
  /// Of the keys in this thread's two rows.
  int positions_[2];
};

}  // namespace foveal::sm90::wide
