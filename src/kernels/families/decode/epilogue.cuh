// The epilogue, for a row whose sums are complete: O /= l, and LSE = m + log(l).
#pragma once

#include "kernels/families/decode/part_sum.cuh"
#include "kernels/families/decode/row_rules.cuh"
#include "kernels/tiles/residuals.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::decode {

/// For the channels from `channel` on. The constructor needs no sums, so it can run while they are awaited.
template <class Result>
class Epilogue {
 public:
  FOVEAL_DEVICE Epilogue(const Params& params, const rules::Sequence& sequence, RowPlace place, int channel)
      : params_(params) {
    const Attention& attention = params.attention;
    const int row = sequence.queries.start + place.query;
    if (attention.sinks.given()) sink_ = attention.sinks.at(0, place.head);
    gain_ = attention.dropout_gain * place.scale(attention.v_scale, attention, sequence.batch);
    out_ = params.out.row<Result>(sequence, place.head, row) + channel;
    ptx::keep_in_register(out_);
    if (params.residual.data != nullptr)
      residual_ = params.residual.row<unsigned char>(sequence, place.head, row) + channel;
    if (channel == 0) stats_ = {params.lse, params.stats, sequence, place.head, row};
  }

  FOVEAL_DEVICE void store(PartSum total) const {
    if (params_.attention.sinks.given()) total.add({PartSum{{sink_, 1}}});
    // An empty row stays zero, and so does one whose sink is -inf.
    const float sum = total.stats.sum == 0 ? 1 : total.stats.sum;
    float* values = total.channels.values;
    Vector<Result, kChannelsInThread> result;
    FOVEAL_UNROLL
    for (int i = 0; i < kChannelsInThread; ++i) {
      values[i] = values[i] * ptx::reciprocal(sum) * gain_;
      result.values[i] = ptx::narrow<Result>(values[i]);
    }
    *reinterpret_cast<decltype(result)*>(out_) = result;
    if constexpr (!kSame<Result, float>) {
      if (residual_ != nullptr) {
        *reinterpret_cast<u32*>(residual_) =
            ptx::pick_bytes(pack_residuals<Result>(values[0], values[1]),
                            pack_residuals<Result>(values[2], values[3]), 0x5410);
      }
    }
    stats_.store(total.stats.row_max, ptx::log2(sum) * kLn2);
  }

 private:
  const Params& params_;
  float sink_ = 0;
  float gain_;
  Result* out_;
  unsigned char* residual_ = nullptr;
  StatsPlace stats_;
};

}  // namespace foveal::decode
