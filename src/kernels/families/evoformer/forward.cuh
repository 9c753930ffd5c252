// The forward pass. A block owns queries and streams keys and values.
#pragma once

#include "kernels/families/evoformer/config.cuh"
#include "kernels/families/evoformer/skeleton.cuh"
#include "kernels/softmax/online_softmax.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::evoformer {

template <AttentionConfig Config>
struct Forward {
  using Params = evoformer::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    if constexpr (Config::kRedoes) {
      redo(params);
    } else {
      compute(params, ptx::block_index());
    }
  }

 private:
  using Block = QuerySkeleton<Config>;
  using Chunk = typename Block::Chunk;
  using Scores = typename Block::Scores;
  using Element = typename Config::Element;
  using P = Operand<Element, Config::kChunkColumns>;
  /// Most chunks find no peaks, so the rounding of all of P is counted here.
  using Softmax = OnlineSoftmax<float>;
  using Sums = Softmax::Sums;

  static constexpr int kStrips = Config::kStrips;

  /// Few rows fail, if any. So few blocks are launched, and each first looks at all its entries at once.
  FOVEAL_DEVICE static void redo(const Params& params) {
    ptx::follow_previous_kernel();
    for (int first = ptx::block_index(); first < params.entries;
         first += ptx::kWarpSize * ptx::block_count()) {
      const int own = first + ptx::lane() * ptx::block_count();
      const FailedRows failed = own < params.entries ? params.failed[own] : FailedRows{};
      const u32 any = failed.in_strip(0) | failed.in_strip(1) | failed.in_strip(2) | failed.in_strip(3);
      for (u32 lanes = ptx::lanes_where(any != 0); lanes != 0; lanes &= lanes - 1)
        compute(params, first + ptx::first_lane(lanes) * ptx::block_count());
    }
  }

  /// Those that are to be stored. A row that has not failed keeps its bits.
  FOVEAL_DEVICE static auto rows_of(const Params& params, int number, const Block& block, int index,
                                    int strip) {
    if constexpr (Config::kRedoes) {
      const u32 failed = params.failed[number].in_strip((block.first_strip() + strip) % 4);
      const auto place = [&](int half) {
        const bool has_failed = (failed & FailedRows::bit(row_in_warp(), block.stage_slot(index), half)) != 0;
        return RowPlace{has_failed ? block.row(strip) + 8 * half : rules::kMaxRows, block.head()};
      };
      return QueryRows<true>(block.sequence(index), place(0), place(1));
    } else {
      return QueryRows(block.sequence(index), block.head(), block.row(strip));
    }
  }

  FOVEAL_DEVICE static void compute(const Params& params, int number) {
    const Block block(params, number);
    Queries queries[Config::kWarpSequences];
    const auto read_queries = [&] {
      Block::for_each_strip(
          [&](int i, int strip) { queries[i].q[strip] = block.read_owned(params.q, i, strip); });
    };
    Carry<Config::kWidth> carries[Config::kWarpSequences][kStrips];
    LocalPieces<1> carried_sums[Config::kWarpSequences][kStrips];
    const int steps = ceil_div(params.attention.sequences.keys.rows, kStepColumns);
    const auto attend = [&](const Chunk& chunk) {
      FOVEAL_UNROLL
      for (int i = 0; i < Config::kWarpSequences; ++i) queries[i].attend(block, chunk, i);
    };
    block.stream_keys(params, read_queries, attend, [&](int step) {
      const Progress<kStepColumns, Softmax::kChunkKeys> progress{steps, steps - 1 - step};
      Block::for_each_strip([&](int i, int strip) {
        queries[i].softmax[strip].carry_over(carries[i][strip], carried_sums[i][strip], queries[i].out[strip],
                                             progress);
      });
    });

    Block::for_each_strip([&](int i, int strip) {
      Softmax& softmax = queries[i].softmax[strip];
      softmax.normalise(queries[i].out[strip], {-ptx::infinity(), -ptx::infinity()}, 1);  // O /= l
      const auto rows = rows_of(params, number, block, i, strip);
      rows.template store<typename Config::Result>(params.out, queries[i].out[strip]);
      store_residuals<typename Config::Result>(params.residual, rows, queries[i].out[strip]);
      softmax.store(params.lse, params.stats, rows);
    });
  }

  /// A warp's rows of one sequence.
  struct Queries {
    typename Block::Owned q[kStrips];
    Softmax softmax[kStrips];
    Accumulator<Config::kWidth> out[kStrips] = {};
    /// The same in all lanes.
    bool settled = false;

    FOVEAL_DEVICE void attend(const Block& block, const Chunk& chunk, int index) {
      P p[kStrips];
      Sums sums[kStrips];
      // S = scale * Q K^T + biases, P = exp(S - m)
      if (!settled || !try_step(p, sums, block, chunk, index)) step(p, sums, block, chunk, index);
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) softmax[strip].count_rounding(p[strip], sums[strip]);
      // O += P V
      add_product_with_columns(out, p, chunk.stage.tiles[block.stage_slot(index)], chunk.column,
                               Config::kWidth);
    }

    FOVEAL_DEVICE bool try_step(P (&p)[kStrips], Sums (&sums)[kStrips], const Block& block,
                                const Chunk& chunk, int index) {
      Scores scores[kStrips];
      block.compute_logits(scores, q, chunk, index);
      bool served = true;
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        served &= softmax[strip].try_step(scores[strip], sums[strip]);
        p[strip] = to_operand<Element>(scores[strip]);
      }
      if (ptx::any_lane(!served)) return false;
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) softmax[strip].accept(sums[strip]);
      return true;
    }

    FOVEAL_DEVICE void step(P (&p)[kStrips], Sums (&sums)[kStrips], const Block& block, const Chunk& chunk,
                            int index) {
      Scores scores[kStrips];
      block.compute_logits(scores, q, chunk, index);
      bool all_settled = true;
      FOVEAL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        sums[strip] = softmax[strip].step(scores[strip]);
        softmax[strip].rescale(out[strip]);  // O *= exp(m_before - m)
        all_settled &= softmax[strip].is_settled();
        p[strip] = to_operand<Element>(scores[strip]);
      }
      settled = !ptx::any_lane(!all_settled);
    }
  };
};

}  // namespace foveal::evoformer
