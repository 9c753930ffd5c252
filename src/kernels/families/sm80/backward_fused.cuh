// All three gradients from one block of eight warps, which owns a tile of keys and streams the queries that
// see them.
//
// Reading shared memory is what limits these products, and a warp reads least for its work when its part of
// the result is near square. So P^T and dS^T go through shared memory, and each product is cut in its own
// way:
//
//   S^T, dP^T    one or two strips of keys by a half or a quarter of the queries
//   dK, dV       32 keys by a slice of the channels
//   dQ           32 queries by 32 channels at a time
#pragma once

#include "kernels/backward/epilogue.cuh"
#include "kernels/backward/probabilities.cuh"
#include "kernels/families/sm80/config.cuh"
#include "kernels/families/sm80/query_stream.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/global_sums.cuh"
#include "kernels/tiles/products.cuh"

namespace foveal::sm80 {

template <DkDvConfig Config>
class BackwardFused {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Skeleton<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      BackwardFused item(params, memory);
      if (work.steps > 0) item.accumulate();
      item.epilogue();
    });
  }

 private:
  using Element = typename Config::Element;
  using Multiply = Products<Config>;

  static constexpr int kWarps = 8;
  static constexpr int kKeys = Config::kTileKeys;
  static constexpr int kQueries = Config::kTileQueries;
  static constexpr int kWarpQueries = kQueries / Config::kWarpsOnStrip;
  static_assert(Skeleton<Config>::kThreads == kWarps * ptx::kWarpSize && Config::kStagesOwned);

  /// A warp's rows of each gradient.
  static constexpr int kBand = 2 * kWarpRows;
  static constexpr int kSlices = kWarps * kBand / kKeys;

  /// Tiles are filled with zeros to whole panels, so the last slice may reach past the head size.
  template <int kSize>
  static constexpr int kSliceChannels = round_up(kSize, 16 * kSlices) / kSlices;
  template <int kColumns>
  using OperandA = typename Multiply::template OperandA<kColumns>;
  using KTile = OwnedTile<Config, 0, Config::kHeadSize>;
  using ScoreTile = SharedTile<Element, kKeys, kQueries>;
  using Rules = TileRules<Config, true, kWarpQueries>;

  struct Memory : KTile, OwnedTile<Config, 1, Config::kValueSize> {
    ScoreTile p;
    ScoreTile grad_s;
    SharedTile<Element, kQueries, Config::kHeadSize> q[Config::kStages];
    SharedTile<Element, kQueries, Config::kValueSize> grad_out[Config::kStages];
    QueryTerms<kQueries> terms[Config::kStages];
    Control control;
  };

  FOVEAL_DEVICE BackwardFused(const Params& params, Memory& memory) : params_(params), memory_(memory) {}

  FOVEAL_DEVICE void accumulate() {
    const OwnedRows<Config, 0, Config::kHeadSize> k(memory_, params_.k, work_);
    const OwnedRows<Config, 1, Config::kValueSize> v(memory_, params_.v, work_);
    const auto load = [&](Step step, int stage) { load_queries<Config>(memory_, params_, step, stage); };
    Carry<kSliceChannels<Config::kHeadSize>> carry_k[2];
    Carry<kSliceChannels<Config::kValueSize>> carry_v[2];
    const auto use = [&](Step step, int stage, int /*left*/) {
      share_scores(k, v, step, stage);
      __syncthreads();
      add_slice(grad_v_, memory_.p, memory_.grad_out[stage]);  // dV += P^T dO
      add_slice(grad_k_, memory_.grad_s, memory_.q[stage]);    // dK += dS^T Q
    };
    const auto finish = [&](Step step, int left) {
      add_grad_q(step);
      const Progress<kQueries> progress{work_.steps, left};
      if (!progress.may_end_chunk()) return;
      FOVEAL_UNROLL
      for (int strip = 0; strip < 2; ++strip) {
        carry_over(carry_k[strip], grad_k_[strip], progress);
        carry_over(carry_v[strip], grad_v_[strip], progress);
      }
    };
    Skeleton<Config>::stream(memory_.control, params_.attention, load, use, finish);
  }

  template <class K, class V>
  FOVEAL_DEVICE void share_scores(const K& k, const V& v, Step step, int stage) const {
    const Attention& attention = params_.attention;
    const int first_query = warp_ / (kWarps / Config::kWarpsOnStrip) * kWarpQueries;
    const ColumnTerms terms(memory_.terms[stage], first_query);
    step.first_row += first_query;

    Accumulator<kWarpQueries> scores[Config::kStrips] = {};
    Multiply::mma_abt(scores, k, memory_.q[stage], first_query);  // S^T = K Q^T
    auto rules = Skeleton<Config>::for_each_strip([&](int strip) {
      Rules own(attention, work_.sequence, step.head, work_.first_row + strip_row(strip) + row_in_warp());
      own.prepare(step);
      own.make_logits(scores[strip]);
      return own;
    });
    make_probabilities<Config::kStrips>(scores, logit_unit<Config>(attention),
                                        terms);  // P^T = exp(S^T - LSE)

    Accumulator<kWarpQueries> grad_p[Config::kStrips] = {};
    Multiply::mma_abt(grad_p, v, memory_.grad_out[stage], first_query);  // dP^T = V dO^T
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      const Rules& own = rules.strips[strip];
      own.differentiate_softmax(grad_p[strip], scores[strip], terms);  // dS^T = P^T * (dP^T - delta)
      own.differentiate_function(grad_p[strip], params_.workspace.captured_sums);
      own.add_bias_gradients(grad_p[strip], params_.workspace.bias_sums);
      own.differentiate_score(grad_p[strip]);
      own.drop(scores[strip]);
    }
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      Multiply::write(memory_.p, strip_row(strip), first_query, scores[strip]);
      Multiply::write(memory_.grad_s, strip_row(strip), first_query, grad_p[strip]);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE int strip_row(int strip) const { return score_row_ + strip * kWarpRows; }

  template <int kChannels, int kSize>
  FOVEAL_DEVICE void add_slice(Accumulator<kChannels> (&sums)[2], ScoreTile& scores,
                               const SharedTile<Element, kQueries, kSize>& tile) const {
    if ((kSlices - 1) * kChannels >= kSize && slice_ * kChannels >= kSize) return;
    const OperandA<kQueries> rows[] = {Multiply::read_rows(scores, first_key_),
                                       Multiply::read_rows(scores, first_key_ + kWarpRows)};
    Multiply::mma_ab(sums, rows, tile, slice_ * kChannels);
  }

  /// dQ += dS K
  FOVEAL_DEVICE void add_grad_q(Step step) const {
    constexpr int kBands = kQueries / kBand;
    constexpr int kChannels = 32;
    constexpr int kStride = kChannels * kWarps / kBands;
    const int first_query = warp_ % kBands * kBand;
    const int first_channel = warp_ / kBands * kChannels;
    const OperandA<kKeys> grad_s[] = {Multiply::read_columns(memory_.grad_s, first_query),
                                      Multiply::read_columns(memory_.grad_s, first_query + kWarpRows)};
    GradQSums* sums = params_.workspace.grad_q_sums + i64{record_of<Config>(memory_, params_, step)} *
                                                          GradQSums::in_record(Config::kHeadSize);
    FOVEAL_UNROLL
    for (int passed = 0; passed < Config::kHeadSize; passed += kStride, ++sums) {
      if (passed + kStride > Config::kHeadSize && passed + first_channel >= Config::kHeadSize) return;
      Accumulator<kChannels> grad_q[2] = {};
      Multiply::mma_ab(grad_q, grad_s, static_cast<KTile&>(memory_).tile, passed + first_channel);
      GradQSums::WarpRows* rows = sums->warps + GradQSums::warp_at(first_query, first_channel);
      FOVEAL_UNROLL
      for (int strip = 0; strip < 2; ++strip) {
        FOVEAL_UNROLL
        for (int i = 0; i < kChannels; i += 8)
          add_to_sums(rows[strip].values[(first_channel % GradQSums::kColumns + i) / 8],
                      grad_q[strip].group(i));
      }
    }
  }

  /// dK *= scale, dV /= 1 - dropout_p
  FOVEAL_DEVICE void epilogue() {
    FOVEAL_UNROLL
    for (int strip = 0; strip < 2; ++strip) {
      grad_k_[strip].scale(params_.attention.score.scale);
      grad_v_[strip].scale(dropout_gain<Config>(params_.attention));
      store_key_gradients<Config>(params_.key_gradients, work_,
                                  first_key_ + strip * kWarpRows + row_in_warp(), grad_k_[strip],
                                  grad_v_[strip], slice_);
    }
  }

  const Params& params_;
  Memory& memory_;
  const Work& work_ = memory_.control.work;
  u32 warp_ = ptx::warp_index();
  int score_row_ = Skeleton<Config>::warp_row();
  int first_key_ = warp_ * kBand % kKeys;
  int slice_ = warp_ * kBand / kKeys;
  Accumulator<kSliceChannels<Config::kHeadSize>> grad_k_[2] = {};
  Accumulator<kSliceChannels<Config::kValueSize>> grad_v_[2] = {};
};

}  // namespace foveal::sm80
