// The epilogue of a row whose parts have been added up: O /= l, and LSE = m + log(l).
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/softmax/part_sum.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal {

/// For the channels from `channel` on. The constructor needs no sums, so it can run while they are awaited.
template <class Result, bool kLargestScore>
class PartEpilogue {
 public:
  FOVEAL_DEVICE PartEpilogue(const Attention& attention, const ForwardResults& results,
                             const rules::Sequence& sequence, int head, int tensor_row, int channel)
      : attention_(attention) {
    if (attention.sinks.given()) sink_ = attention.sinks.at(0, head);
    gain_ = attention.dropout_gain * cache_scale(attention.v_scale, attention, sequence, head);
    out_ = results.out.row<Result>(sequence, head, tensor_row) + channel;
    ptx::keep_in_register(out_);
    if (results.residual.data != nullptr)
      residual_ = results.residual.row<unsigned char>(sequence, head, tensor_row) + channel;
    if (channel == 0) stats_ = {results.lse, results.stats, sequence, head, tensor_row};
  }

  template <int kChannels>
  FOVEAL_DEVICE void store(PartSum<kChannels> total) const {
    if constexpr (kLargestScore) stats_.store_largest_score(total.stats.largest, total.stats.sum);
    if (attention_.sinks.given()) total.add({PartSum<kChannels>{{sink_, 1}}});
    // An empty row stays zero, and so does one whose sink is -inf.
    const float sum = total.stats.sum == 0 ? 1 : total.stats.sum;
    FOVEAL_UNROLL
    for (float& value : total.channels.values) value = value * ptx::reciprocal(sum) * gain_;
    store_channels(total.channels);
    stats_.store(total.stats.row_max, ptx::log2(sum) * kLn2);
  }

  /// The same for a sum of chunks.
  template <int kChannels>
  FOVEAL_DEVICE void store_chunks(PartSum<kChannels> total) const {
    if constexpr (kLargestScore) stats_.store_largest_score(total.stats.largest, total.stats.sum);
    const RowEnd end(total.stats, attention_.sinks.given() ? sink_ : -ptx::infinity(), gain_);
    FOVEAL_UNROLL
    for (float& value : total.channels.values) value = ptx::rounded_product(value, end.factor);
    store_channels(total.channels);
    stats_.store(end.row_max, end.log_sum);
  }

 private:
  template <int kChannels>
  FOVEAL_DEVICE void store_channels(const Vector<float, kChannels>& channels) const {
    const float* values = channels.values;
    Vector<Result, kChannels> result;
    FOVEAL_UNROLL
    for (int i = 0; i < kChannels; ++i) result.values[i] = ptx::narrow<Result>(values[i]);
    *reinterpret_cast<decltype(result)*>(out_) = result;
    if constexpr (!kSame<Result, float>) {
      if (residual_ != nullptr) {
        Vector<u32, kChannels / 4> words;
        FOVEAL_UNROLL
        for (int i = 0; i < kChannels; i += 4) {
          words.values[i / 4] = ptx::pick_bytes(pack_residuals<Result>(values[i], values[i + 1]),
                                                pack_residuals<Result>(values[i + 2], values[i + 3]), 0x5410);
        }
        *reinterpret_cast<decltype(words)*>(residual_) = words;
      }
    }
  }

  const Attention& attention_;
  float sink_ = 0;
  float gain_;
  Result* out_;
  unsigned char* residual_ = nullptr;
  StatsPlace stats_;
};

}  // namespace foveal
