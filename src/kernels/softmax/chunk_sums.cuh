// Merges a row's chunks (schedule/chunks.h), one after another:
//
//   m' = max(m, m_chunk)      (l', O') = exp(m - m') * (l, O) + exp(m_chunk - m') * (l_chunk, O_chunk)
//
// A block does this as it goes, and passes/merge_parts.cuh does it for a tile that was split. Both must get
// the same bits, so every rounding is spelled out. A chunk in which the row sees no key changes nothing.
#pragma once

#include "kernels/softmax/results.h"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/query_rows.cuh"

namespace foveal {

FOVEAL_DEVICE PartStats no_keys() { return {-ptx::infinity(), 0, -ptx::infinity()}; }

struct ChunkWeights {
  float of_earlier = 0;
  float of_chunk = 0;

  ChunkWeights() = default;

  /// Also merges the chunk's m and l into `merged`.
  FOVEAL_DEVICE ChunkWeights(PartStats& merged, PartStats chunk) {
    const float row_max = ptx::max(merged.row_max, chunk.row_max);
    const float subtracted = row_max == -ptx::infinity() ? 0 : row_max;
    of_earlier = ptx::exp2(ptx::rounded_product(merged.row_max - subtracted, kLog2E));
    of_chunk = ptx::exp2(ptx::rounded_product(chunk.row_max - subtracted, kLog2E));
    merged = {row_max, (*this)(merged.sum, chunk.sum), ptx::max(merged.largest, chunk.largest)};
  }

  FOVEAL_DEVICE float operator()(float earlier, float chunk) const {
    return ptx::fused(chunk, of_chunk, ptx::rounded_product(earlier, of_earlier));
  }
};

/// What is left to do once all chunks are merged: O *= factor, and LSE = row_max + log_sum.
struct RowEnd {
  float row_max = 0;
  float log_sum = 0;
  float factor = 0;

  RowEnd() = default;

  /// The sink is one more chunk, with l = 1 and O = 0. An empty row stays zero.
  FOVEAL_DEVICE RowEnd(PartStats merged, float sink, float gain) {
    const ChunkWeights weights(merged, {sink, 1});
    const float sum = merged.sum == 0 ? 1 : merged.sum;
    row_max = merged.row_max;
    log_sum = ptx::rounded_product(ptx::log2(sum), kLn2);
    factor = ptx::rounded_product(ptx::rounded_product(gain, weights.of_earlier), ptx::reciprocal(sum));
  }
};

/// Room in local memory for a thread's part of the merged O, in fp32.
template <int kColumns>
using ChunkRoom = LocalPieces<kColumns / 8>;

/// The whole m and l of a thread's two rows. In the epilogue it stands for an OnlineSoftmax.
class MergedRows {
 public:
  [[nodiscard]] FOVEAL_DEVICE PartStats stats(int half) const { return merged_[half]; }
  [[nodiscard]] FOVEAL_DEVICE static float rounding_gain(int /*half*/, float /*sum*/) { return 1; }

  template <int kColumns>
  FOVEAL_DEVICE void normalise(Accumulator<kColumns>& out, const float (&sinks)[2], float gain) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) ends_[half] = RowEnd(merged_[half], sinks[half], gain);
    out.for_each([&](float& value, int half, int /*slot*/) {
      value = ptx::rounded_product(value, ends_[half].factor);
    });
  }

  template <bool kPacked>
  FOVEAL_DEVICE void store(const Rows& lse, const Rows& stats, const QueryRows<kPacked>& rows) const {
    const int half = lane_in_quad();
    const RowEnd own = half == 0 ? ends_[0] : ends_[1];
    if (half < 2 && rows.exists(half)) rows.stats_place(lse, stats, half).store(own.row_max, own.log_sum);
  }

 protected:
  PartStats merged_[2] = {no_keys(), no_keys()};

 private:
  RowEnd ends_[2];
};

class ChunkSums : public MergedRows {
 public:
  /// Takes the m and l of a chunk whose P is complete, and restarts the softmax. All lanes take part.
  template <class Softmax>
  FOVEAL_DEVICE void close(Softmax& softmax) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const PartStats chunk = softmax.stats(half);
      gains_[half] = softmax.rounding_gain(half, chunk.sum);
      weights_[half] = ChunkWeights(merged_[half], chunk);
    }
    softmax.restart();
  }

  /// Follows `close` once that chunk's O is complete, and leaves `out` zero for the next.
  template <class Room, int kColumns>
  FOVEAL_DEVICE void put_away(Room& room, Accumulator<kColumns>& out) {
    merge(room, out);
    FOVEAL_UNROLL
    for (int index = 0; index < kColumns / 8; ++index) {
      const float* values = out.group(8 * index);
      room.write(index, {{ptx::as_bits(values[0]), ptx::as_bits(values[1]), ptx::as_bits(values[2]),
                          ptx::as_bits(values[3])}});
    }
    out = {};
    has_earlier_ = true;
  }

  /// The same for the last chunk, which leaves the merged O in `out`.
  template <class Room, int kColumns>
  FOVEAL_DEVICE void merge(const Room& room, Accumulator<kColumns>& out) const {
    FOVEAL_UNROLL
    for (int index = 0; index < kColumns / 8; ++index) {
      const FourWords earlier = has_earlier_ ? room.read(index) : FourWords{};
      float* values = out.group(8 * index);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i)
        values[i] =
            weights_[i / 2](ptx::as_float(earlier.values[i]), ptx::rounded_product(values[i], gains_[i / 2]));
    }
  }

 private:
  /// Of the chunk that was closed last.
  ChunkWeights weights_[2];
  float gains_[2] = {};
  bool has_earlier_ = false;
};

}  // namespace foveal
