// The forward pass. A block owns queries and streams keys and values.
#pragma once

#include "kernels/evoformer/frame.cuh"
#include "kernels/online_softmax.cuh"

namespace foveal::evoformer {

template <class Config>
struct Forward {
  using Params = evoformer::Params;
  using Block = QueryFrame<Config>;
  using Element = typename Config::Element;
  using Scores = typename Block::Scores;

  static constexpr int kSequences = Config::kWarpSequences;
  static constexpr int kStrips = Config::kStrips;

  FOVEAL_DEVICE static void run(const Params& params) {
    const Block block(params);
    typename Block::Owned q[kSequences][kStrips];
    Block::for_each_strip([&](int i, int strip) { q[i][strip] = block.read_owned(params.q, i, strip); });
    OnlineSoftmax softmax[kSequences][kStrips];
    Accumulator<Config::kWidth> out[kSequences][kStrips] = {};

    block.stream_keys(params, [&](const typename Block::Chunk& chunk) {
      Scores pair_bias[kStrips];
      block.read_pair_bias(pair_bias, chunk);
      FOVEAL_UNROLL
      for (int i = 0; i < kSequences; ++i) {
        Scores scores[kStrips];
        block.compute_logits(scores, q[i], pair_bias, chunk, i);
        Operand<Element, Config::kChunkColumns> weights[kStrips];
        FOVEAL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          softmax[i][strip].weigh(scores[strip]);
          softmax[i][strip].rescale(out[i][strip]);
          weights[strip] = to_operand<Element>(scores[strip]);
        }
        add_product_with_columns(out[i], weights, chunk.stage.tiles[block.seat(i)], chunk.column,
                                 Config::kWidth);
      }
    });

    Block::for_each_strip([&](int i, int strip) {
      softmax[i][strip].normalise(out[i][strip], -ptx::infinity(), 1);
      block.store_owned(params.out, i, strip, out[i][strip]);
      softmax[i][strip].store(params.lse, params.stats, block.sequence(i), block.head(), block.row(strip));
    });
  }
};

}  // namespace foveal::evoformer
