// The forward pass under key_indices. A block owns some heads of one query, and streams the keys that it
// names. Registers hold at most 256 channels of O, so a wider head has several warps on each strip of rows.
// They share the gathered keys, but each computes the scores.
#pragma once

#include "kernels/families/indexed/config.cuh"
#include "kernels/families/indexed/key_stream.cuh"
#include "kernels/softmax/epilogue.cuh"
#include "kernels/tiles/products.cuh"
#include "kernels/tiles/residuals.cuh"

namespace foveal::indexed {

template <ForwardConfig Config>
class Forward {
 public:
  using Params = ForwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const Attention& attention = params.attention;
    const HeadTile<Config> work(attention);
    if (!work.exists()) return;
    auto& memory = shared_memory<Memory, Config>();
    const Queries q(memory.q, params.q, work);
    const RowRules<Config> rules[] = {work.own_rules(attention, 0), work.own_rules(attention, 1)};
    Softmax softmax[] = {Softmax(logit_unit<Config>(attention))};
    Out out[1] = {};
    ChunkSums chunks;
    ChunkRoom<Config::kSliceChannels> earlier_chunks;

    const auto attend = [&](const int* keys, const auto& k, const auto& v) {
      Accumulator<Config::kTileKeys> scores[1] = {};
      Multiply::mma_abt(scores, q, k);  // S = Q K^T
      memory.keys.scale_by_key(*scores, k);
      scores->for_each([&](float& score, int half, int slot) {
        score = rules[half].template logit<Config::kMasks>(score, keys[column_of(slot)]);
      });
      Softmax::step_and_rescale(softmax, scores, out);  // P = exp(S - m), O *= exp(m_before - m)
      scores->for_each(
          [&](float& p, int half, int slot) { p = rules[half].keeps(keys[column_of(slot)]) ? p : 0; });
      const typename Multiply::template OperandA<Config::kTileKeys> p[] = {Multiply::operand_a(*scores)};
      Multiply::mma_ab(out, p, v.template columns<Config::kSliceChannels>(work.first_channel),
                       0);  // O += P V
    };
    memory.keys.for_each_step(params, work, attend, [&](int left) {
      if (left > 0 && (KeyStream<Config>::steps(params) - left) % kChunkSteps != 0) return;
      chunks.close(*softmax);
      left > 0 ? chunks.put_away(earlier_chunks, *out) : chunks.merge(earlier_chunks, *out);
    });
    epilogue(params, work, chunks, *out);
  }

 private:
  using Multiply = Products<Config>;
  using Softmax = OnlineSoftmax<typename Config::Element, Config::kLargestScore>;
  using Queries = HeadRows<Config, Config::kHeadSize>;
  using Out = Accumulator<Config::kSliceChannels>;
  using Result = typename Config::Result;

  /// Chunks keep a long sum accurate. They count from the list's start, so entries after the last key change
  /// no bit.
  static constexpr int kChunkSteps = 1024 / Config::kTileKeys;

  struct Memory {
    typename Queries::Tile q;
    KeyStream<Config> keys;
  };

  FOVEAL_DEVICE static void epilogue(const Params& params, const HeadTile<Config>& work, ChunkSums& sums,
                                     Out& out) {
    const Attention& attention = params.attention;
    const ForwardResults& results = params.results;
    const QueryRows<true> rows = work.own_rows();
    const auto sink = [&](int half) {
      return attention.sinks.given() ? attention.sinks.at(0, rows.head(half)) : -ptx::infinity();
    };
    const float gain =
        attention.dropout_gain * cache_scale(attention.v_scale, attention, work.sequence, work.heads.begin);
    if (Config::kLargestScore && work.first_channel == 0) store_largest_score(sums, results.stats, rows);
    sums.normalise(out, {sink(0), sink(1)}, gain);  // O /= l
    rows.store<Result>(results.out.from_channel<Result>(work.first_channel), out);
    store_residuals<Result>(results.residual.from_channel<unsigned char>(work.first_channel), rows, out);
    if (work.first_channel == 0) sums.store(results.lse, results.stats, rows);
  }
};

}  // namespace foveal::indexed
