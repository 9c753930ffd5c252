// Finds the F of rules/feedback.h. A block takes one group of channels of one sequence's key head.
#pragma once

#include "kernels/ops/quantise/row_share.cuh"
#include "kernels/tiles/warp_product.cuh"

namespace foveal::quantising {

template <QuantiseConfig Config>
class FitFeedback {
 public:
  using Params = quantising::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    static_assert(sizeof(Memory) <= fit_shared_bytes(kGroup));
    extern __shared__ __align__(1024) unsigned char bytes[];
    auto& memory = *reinterpret_cast<Memory*>(bytes);
    Unravel<u32> unravel{blockIdx.x};
    const int first_channel = unravel(Config::kHeadSize / kGroup) * kGroup;
    const int key_head = unravel(params.key_heads);

    sum_outer_products(params, params.sequences[static_cast<int>(unravel.rest)], key_head, first_channel,
                       memory);
    damp(memory.c, lesser(kGroup, params.q.wide.width - first_channel));
    eliminate(memory.c);
    store(memory.c, params.feedback + i64{blockIdx.x} * feedback_pieces(kGroup));
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kGroup = Config::kGroup;
  static constexpr int kTileRows = 32;
  /// An odd stride frees its columns of bank conflicts.
  using Matrix = float[kGroup][kGroup + 1];

  union Memory {
    SharedTile<Element, kTileRows, kGroup> queries[kStagedSamples / kTileRows];
    Matrix c;
  };

  /// C = Q^T Q
  FOVEAL_DEVICE static void sum_outer_products(const Params& params, const rules::Sequence& sequence,
                                               int key_head, int first_channel, Memory& memory) {
    const rules::QuerySamples samples{params.query_heads > 0 ? sequence.queries.length : 0,
                                      params.group_size};
    const int first_row = ptx::warp_index() * kWarpRows;
    Accumulator<kGroup> sums{};
    // A thread takes eight channels of every 16th sample.
    const int channel = ptx::thread_index() % (kGroup / 8) * 8;
    const auto staged = [](int n) { return ptx::thread_index() / (kGroup / 8) + 16 * n; };
    FourWords pieces[kStagedSamples / 16];
    // Each round's loads run under the products of the round before.
    for (int first = 0;; first += kStagedSamples) {
      FOVEAL_UNROLL
      for (int n = 0; n < kStagedSamples / 16; ++n) {
        const int sample = first + staged(n);
        const TileRow row{sequence, key_head * samples.heads + samples.head(sample),
                          sequence.queries.start + samples.row(sample), sample < samples.count()};
        pieces[n] = load_eight<Config>(params.q.wide, row, first_channel + channel);
      }
      FOVEAL_NO_UNROLL
      for (int tile = 0; tile < kStagedSamples / kTileRows && first > 0; ++tile) {
        const Operand<Element, kTileRows> transposed[] = {memory.queries[tile].read_columns(first_row)};
        add_product_with_columns(&sums, transposed, memory.queries[tile], 0, 0);
      }
      __syncthreads();
      if (first >= samples.count()) break;
      FOVEAL_UNROLL
      for (int n = 0; n < kStagedSamples / 16; ++n)
        memory.queries[staged(n) / kTileRows].template at<FourWords>(staged(n) % kTileRows, channel) =
            pieces[n];
      __syncthreads();
    }
    sums.for_each([&](float& sum, int half, int slot) {
      memory.c[rules::feedback_place(first_row + row_in_warp() + 8 * half)]
              [rules::feedback_place(column_of(slot))] = sum;
    });
    __syncthreads();
  }

  FOVEAL_DEVICE static void damp(Matrix& c, int channels) {
    if (ptx::warp_index() == 0) {
      float trace = 0;
      for (int i = ptx::lane(); i < kGroup; i += ptx::kWarpSize) trace += c[i][i];
      const float damping = rules::feedback_damping(float_sum_in_warp(trace), channels);
      for (int i = ptx::lane(); i < kGroup; i += ptx::kWarpSize) c[i][i] += damping;
    }
    __syncthreads();
  }

  /// A thread holds four columns of one row from each block. A row goes back to memory when it is the
  /// pivot's, and then changes no more.
  FOVEAL_DEVICE static void eliminate(Matrix& c) {
    constexpr int kBlock = rules::kFeedbackBlock;
    const int own_row = ptx::thread_index() / (kGroup / 4);
    const auto column = [](int n) { return ptx::thread_index() % (kGroup / 4) + n * (kGroup / 4); };
    float held[kGroup / kBlock][4];
    FOVEAL_UNROLL
    for (int n = 0; n < 4 * kGroup / kBlock; ++n)
      held[n / 4][n % 4] = c[n / 4 * kBlock + own_row][column(n % 4)];
    const auto put_back = [&](int block) {
      FOVEAL_UNROLL
      for (int n = 0; n < 4; ++n) c[block * kBlock + own_row][column(n)] = held[block][n];
    };
    FOVEAL_UNROLL
    for (int last = kGroup / kBlock - 1; last > 0; --last) {
      FOVEAL_NO_UNROLL
      for (int pivot = last * kBlock + kBlock - 1; pivot >= last * kBlock; --pivot) {
        if (pivot == last * kBlock + own_row) put_back(last);
        __syncthreads();
        const float per_pivot = ptx::reciprocal(c[pivot][pivot]);
        float factors[4];
        FOVEAL_UNROLL
        for (int n = 0; n < 4; ++n)
          factors[n] = rules::is_eliminated(pivot, column(n)) ? c[pivot][column(n)] * per_pivot : 0;
        FOVEAL_UNROLL
        for (int n = 0; n < 4 * (last + 1); ++n)
          held[n / 4][n % 4] -= c[pivot][n / 4 * kBlock + own_row] * factors[n % 4];
      }
    }
    put_back(0);
    __syncthreads();
  }

  FOVEAL_DEVICE static void store(const Matrix& c, FeedbackPiece* pieces) {
    // Warp w takes each block's strip w.
    const int strip = ptx::warp_index();
    const int i = 16 * strip + 2 * lane_in_quad();
    for (int block = 2 * strip + 1; block < kGroup / rules::kFeedbackBlock; ++block) {
      const int j = rules::kFeedbackBlock * block + row_in_warp();
      const auto at = [&, per_diagonal = ptx::reciprocal(c[j][j])](int row) {
        return rules::feedback_at(c, row, j, per_diagonal);
      };
      const auto pair = [&](int row) { return ptx::pack<bf16>(at(row), at(row + 1)); };
      pieces[(first_strip(block) + strip) * ptx::kWarpSize + ptx::lane()] = {pair(i), pair(i + 8)};
    }
  }
};

}  // namespace foveal::quantising
