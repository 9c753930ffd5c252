// The dQ postprocess: dQ = scale * its fp32 sums, in the result's dtype and layout.
#pragma once

#include "kernels/backward/workspace.h"
#include "kernels/tiles/global_sums.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal {

/// The part of dQ that one GradQSums stands for.
template <class Config>
class GradQTile {
 public:
  FOVEAL_DEVICE GradQTile(const Rows& grad_q, const rules::Sequence& sequence, int head, int first_row,
                          int first_channel = 0)
      : corner_(grad_q.row<Result>(sequence, head, sequence.queries.start + first_row) + first_channel),
        row_stride_(grad_q.strides.row),
        rows_(sequence.queries.length - first_row),
        width_(grad_q.width - first_channel) {
    ptx::keep_in_register(corner_);
  }

  /// A warp scales and stores `sums.warps[strip]`, kColumns at a time.
  template <int kColumns>
  FOVEAL_DEVICE void store(const GradQSums& sums, int strip, float scale) const {
    const int block = strip / 4;
    const int row = GradQSums::first_row(Config::kTileQueries, block) + strip % 4 * kWarpRows + row_in_warp();
    FOVEAL_NO_UNROLL
    for (int first = 0; first < GradQSums::kColumns; first += kColumns) {
      Accumulator<kColumns> values;
      FOVEAL_UNROLL
      for (int i = 0; i < kColumns / 8; ++i) {
        const auto four = read_sums(sums.warps[strip].values[first / 8 + i]);
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) values.values[4 * i + j] = four.values[j] * scale;
      }
      const int column = GradQSums::first_column(Config::kTileQueries, block) + first;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int own = row + 8 * half;
        store_row(corner_ + own * row_stride_ + column, own < rows_ ? width_ - column : 0, values, half);
      }
    }
  }

 private:
  using Result = typename Config::Result;

  Result* corner_;
  i64 row_stride_;
  int rows_;
  int width_;
};

}  // namespace foveal
