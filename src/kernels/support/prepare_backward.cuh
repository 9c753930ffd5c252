// Fills in one record of the backward workspace for each block: the queries' terms, and zeros for the dQ
// sums.
#pragma once

#include "kernels/output_products.cuh"
#include "kernels/query_stats.cuh"
#include "kernels/support/params.h"
#include "kernels/support/search.cuh"

namespace foveal::support {

template <class Config>
struct PrepareBackward {
  using Params = PrepareBackwardParams;

  static constexpr int kQueries = Config::kTileQueries;
  using Place = NumberedTile;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const int record = ptx::block_index();
    const Place place(params.attention, kQueries, record);
    if (!place.exists()) return;
    if (params.workspace.chores.groups != nullptr && set_up_chores(params, place, record)) return;
    QueryTerms<kQueries>& terms = params.workspace.query_terms<kQueries>(record);

    // One thread for each query turns its stats into a shift.
    const int own_query = ptx::thread_index();
    const QueryStats stats = own_query < kQueries ? QueryStats::read(params.sources, place.sequence,
                                                                     place.head, place.first_row + own_query)
                                                  : QueryStats{};
    __shared__ float products[kQueries];
    FOVEAL_UNROLL
    for (int first = 0; first < Config::kValueSize; first += kChannels)
      multiply_rows(params, place, first, products);
    if (params.workspace.grad_q_sums != nullptr)
      clear(params.workspace.grad_q_sums + i64{record} * Config::kGradQSums);

    const int any_huge = __syncthreads_or(static_cast<int>(stats.is_huge()));
    if (own_query < kQueries) terms.set(own_query, stats.terms(products[own_query]));
    if (own_query == 0) terms.set_any_huge(any_huge != 0);
  }

 private:
  static constexpr int kChannels = lesser(Config::kValueSize, 8 * ptx::kWarpSize);

  template <class Element>
  FOVEAL_DEVICE static const Element* row_of(const Rows& tensor, const Place& place, int query) {
    return tensor.row<Element>(place.sequence, place.head,
                               place.sequence.queries.start + place.first_row + query);
  }

  /// Adds kChannels channels' share of dO . O to products[query]. Adjacent lanes share a row, 8 channels
  /// each.
  FOVEAL_DEVICE static void multiply_rows(const Params& params, const Place& place, int first_channel,
                                          float* products) {
    constexpr int kLanes = kChannels / 8;
    constexpr int kRowsAtOnce = kThreads / kLanes;
    constexpr int kPasses = ceil_div(kQueries, kRowsAtOnce);
    using OutPiece = EightChannels<typename Config::Out>;
    using GradPiece = EightChannels<typename Config::Element>;
    const int channel = first_channel + ptx::thread_index() % kLanes * 8;
    const int first_query = ptx::thread_index() / kLanes;
    const int queries = lesser(kQueries, place.sequence.queries.length - place.first_row);

    // All loads are issued before the first is used.
    OutPiece out[kPasses] = {};
    GradPiece grad_out[kPasses] = {};
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int query = first_query + pass * kRowsAtOnce;
      if (query >= queries || channel >= params.sources.out.width) continue;
      out[pass].load(row_of<typename Config::Out>(params.sources.out, place, query) + channel);
      grad_out[pass].load(row_of<typename Config::Element>(params.sources.grad_out, place, query) + channel);
    }
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      float sum = 0;
      out[pass].add_products(grad_out[pass], sum);
      FOVEAL_UNROLL
      for (int bit = 1; bit < kLanes; bit *= 2) sum += ptx::exchange(sum, bit);
      const int query = first_query + pass * kRowsAtOnce;
      if (channel == first_channel && query < kQueries)
        products[query] = first_channel == 0 ? sum : products[query] + sum;
    }
  }

  /// Clears this record's share of the board, and tells whether it is left to the chores.
  FOVEAL_DEVICE static bool set_up_chores(const Params& params, const Place& place, int record) {
    const Attention& attention = params.attention;
    const ChoreBoard& board = params.workspace.chores;
    const int group = ChoreBoard::group(attention.query_heads / attention.group_size, place.sequence.batch,
                                        place.head / attention.group_size);
    if (ptx::thread_index() == 0) {
      board.delivered[record] = 0;
      if (place.first_row == 0 && place.head % attention.group_size == 0) board.groups[group] = {};
      if (record == 0) *board.claimed = 0;
    }
    return group >= board.prepared_groups;
  }

  FOVEAL_DEVICE static void clear(GradQSums* sums) {
    auto* pieces = reinterpret_cast<Vector<float, 4>*>(sums);
    FOVEAL_UNROLL
    for (u32 i = 0; i < Config::kGradQSums * sizeof(GradQSums) / 16; i += kThreads)
      pieces[i + threadIdx.x] = {};
  }
};

}  // namespace foveal::support
