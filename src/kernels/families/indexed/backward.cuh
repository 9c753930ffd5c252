// The backward pass under key_indices. A block owns some heads of one query, as in the forward, and sums
// their dQ in registers. P and dS go through shared memory, so that dK and dV are summed over all the block's
// heads before they are added to their keys' rows. Blocks add in any order, so those two gradients do not
// repeat.
#pragma once

#include "kernels/backward/delta_errors.cuh"
#include "kernels/families/indexed/config.cuh"
#include "kernels/families/indexed/key_stream.cuh"
#include "kernels/tiles/carry.cuh"
#include "kernels/tiles/global_sums.cuh"
#include "kernels/tiles/products.cuh"

namespace foveal::indexed {

template <BackwardConfig Config>
class Backward {
 public:
  using Params = BackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    const HeadTile<Config> work(params.attention);
    if (!work.exists()) return;
    Backward pass(params, work);
    if constexpr (Config::kCorrectsDelta) pass.correct_delta();
    Carry<Config::kSliceChannels> carry;
    pass.memory_.keys.for_each_step(
        params, work, [&](const int* keys, const auto& k, const auto& v) { pass.step(keys, k, v); },
        [&](int left) {
          carry_over(carry, pass.grad_q_,
                     Progress<Config::kTileKeys>{KeyStream<Config>::steps(params), left});
        });
    pass.epilogue();
  }

 private:
  using Element = typename Config::Element;
  using Result = typename Config::Result;
  using Multiply = Products<Config>;
  using Queries = HeadRows<Config, Config::kHeadSize>;
  using GradOut = HeadRows<Config, Config::kValueSize>;
  using Scores = Accumulator<Config::kTileKeys>;
  /// For one row. NVRTC 13.0 gives its members' defaults only to the first row of a two-dimensional array.
  using Traces = Vector<LogitTrace, Scores::kSlots>;
  using ScoreTile = SharedTile<Element, Config::kTileHeads, Config::kTileKeys>;

  struct Memory {
    typename Queries::Tile q;
    typename GradOut::Tile grad_out;
    ScoreTile p;
    ScoreTile grad_s;
    KeyStream<Config> keys;
  };

  FOVEAL_DEVICE Backward(const Params& params, const HeadTile<Config>& work) : params_(params), work_(work) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half)
      terms_.read(half, params.attention, params.workspace, work.sequence, work.own(half).head,
                  work.own(half).query);
  }

  /// Every warp on a strip has the same P and dS, and this one speaks for them.
  [[nodiscard]] FOVEAL_DEVICE bool leads_strip() const { return work_.first_channel == 0; }

  /// A first pass over the keys; see rules/delta_error.h.
  FOVEAL_DEVICE void correct_delta() {
    TileSums weights;
    TileSums gradients;
    const auto add = [&](const int* keys, const auto& k, const auto& v) {
      Traces traces[2];
      const Scores p = probabilities(keys, k, traces);
      weights.add(p), gradients.add(grad_scores(keys, v, p));
    };
    memory_.keys.for_each_step(params_, work_, add, [](int /*left*/) {});
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const rules::RowTotals totals{weights.of_row(half), gradients.of_row(half)};
      const RowPlace place = work_.own(half);
      if (place.query != work_.query) continue;
      OneQueryTerms terms = terms_.of(half);
      terms.delta += delta_error(totals, terms, params_.attention, params_.grad_lse, work_.sequence, place);
      terms_.set(half, terms);
      // For the gradient of the sinks.
      if (leads_strip() && lane_in_quad() == 0)
        params_.workspace.delta<kRecordQueries>(params_.attention, work_.sequence, place.head, place.query) =
            terms.delta;
    }
  }

  template <class KeyTile>
  FOVEAL_DEVICE Scores probabilities(const int* keys, const KeyTile& k, Traces (&traces)[2]) {
    Scores p{};
    Multiply::mma_abt(&p, q_, k);  // S = Q K^T
    p.for_each([&](float& score, int half, int slot) {
      score = rules_[half].template logit<Config::kMasks>(score, keys[column_of(slot)],
                                                          traces[half].values[slot]);
    });
    make_probabilities(&p, logit_unit<Config>(params_.attention), terms_);  // P = exp(S - LSE)
    return p;
  }

  /// dS = P * (dP - delta), where dropout applies to dP as it does to the P of dV.
  template <class ValueTile>
  FOVEAL_DEVICE Scores grad_scores(const int* keys, const ValueTile& v, const Scores& p) {
    Scores grad_s{};
    Multiply::mma_abt(&grad_s, grad_out_, v);  // dP = dO V^T
    grad_s.for_each([&](float& grad, int half, int slot) {
      const bool kept = rules_[half].keeps(keys[column_of(slot)]);
      grad = p(half, slot) * ((kept ? grad : 0) * params_.attention.dropout_gain - terms_.delta(half, slot));
    });
    return grad_s;
  }

  template <class KeyTile, class ValueTile>
  FOVEAL_DEVICE void step(const int* keys, const KeyTile& k, const ValueTile& v) {
    const Attention& attention = params_.attention;
    Traces traces[2];
    Scores p = probabilities(keys, k, traces);
    Scores grad_s = grad_scores(keys, v, p);
    p.for_each([&](float& weight, int half, int slot) {
      if (!rules_[half].keeps(keys[column_of(slot)])) weight = 0;
    });
    differentiate_function(grad_s, traces, keys);
    add_bias_gradient<typename Config::FirstBias>(params_.workspace.bias_sums[0], grad_s, keys);
    add_bias_gradient<typename Config::SecondBias>(params_.workspace.bias_sums[1], grad_s, keys);
    grad_s.for_each([&](float& grad, int half, int slot) {
      row_sums_[half] += grad;
      grad *= traces[half].values[slot].derivative;
    });

    if (leads_strip()) {
      Multiply::write(memory_.p, work_.first_row, 0, p);
      Multiply::write(memory_.grad_s, work_.first_row, 0, grad_s);
    }
    const typename Multiply::template OperandA<Config::kTileKeys> left[] = {Multiply::operand_a(grad_s)};
    Multiply::mma_ab(&grad_q_, left, k.template columns<Config::kSliceChannels>(work_.first_channel),
                     0);  // dQ += dS K
    __syncthreads();
    add_to_keys(params_.key_sums.k, memory_.grad_s, memory_.q, attention.score.scale, keys);  // dK += dS^T Q
    add_to_keys(params_.key_sums.v, memory_.p, memory_.grad_out, attention.dropout_gain,
                keys);  // dV += P^T dO
  }

  /// Takes dS back through the score function. All warps on a strip do so, but only the first one's sums
  /// count.
  FOVEAL_DEVICE void differentiate_function(Scores& grad_s, const Traces (&traces)[2],
                                            const int* keys) const {
    if constexpr (Config::ScoreFunction::kGiven) {
      CapturedGradients<Config> captured(params_.workspace.captured_sums, leads_strip());
      grad_s.for_each([&](float& grad, int half, int slot) {
        const auto modified =
            rules_[half].modified(traces[half].values[slot].unmodified, keys[column_of(slot)]);
        grad = captured.pull_back(grad, modified, half, slot);
      });
      captured.finish();
    }
  }

  /// dBias += dS
  template <class Bias>
  FOVEAL_DEVICE void add_bias_gradient(const BiasSums& sums, Scores& grad_s, const int* keys) const {
    if constexpr (Bias::kSummed) {
      grad_s.for_each([&](float grad, int half, int slot) {
        const RowPlace place = work_.own(half);
        const int key = keys[column_of(slot)];
        if (!leads_strip() || place.query != work_.query || key < 0) return;
        const i64 row = Bias::kSumsByQuery ? i64{place.query} * sums.shape.keys : 0;
        ptx::add_to_global(sums.head<typename Bias::Sum>(work_.sequence, place.head) + row + key, grad);
      });
    }
  }

  /// sums[keys] += factor * weights^T vectors. The warps take turns at 16 keys by one panel of channels.
  template <class Vectors>
  FOVEAL_DEVICE void add_to_keys(const Rows& sums, const ScoreTile& weights, const Vectors& vectors,
                                 float factor, const int* keys) const {
    constexpr int kWidth = Vectors::kPanelColumns;
    constexpr int kKeyStrips = Config::kTileKeys / kWarpRows;
    FOVEAL_NO_UNROLL
    for (int task = ptx::warp_index(); task < kKeyStrips * Vectors::kPanels;
         task += HeadTile<Config>::kWarps) {
      const int first_key = task % kKeyStrips * kWarpRows;
      const int first_channel = task / kKeyStrips * kWidth;
      const typename Multiply::template OperandA<Config::kTileHeads> left[] = {
          Multiply::read_columns(weights, first_key)};
      Accumulator<kWidth> product{};
      Multiply::mma_ab(&product, left, vectors.template columns<kWidth>(first_channel), 0);
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = keys[first_key + row_in_warp() + 8 * half];
        if (key < 0) continue;
        auto* row =
            sums.row<AtomicSum<Element>>(work_.sequence, work_.key_head, work_.sequence.keys.start + key) +
            first_channel;
        FOVEAL_UNROLL
        for (int slot = 0; slot < Accumulator<kWidth>::kSlots; ++slot) {
          if (first_channel + slot / 2 * 8 < sums.width)
            ptx::add_to_global(row + column_of(slot), factor * product(half, slot));
        }
      }
    }
  }

  FOVEAL_DEVICE void epilogue() {
    const Attention& attention = params_.attention;
    const QueryRows<true> rows = work_.own_rows();
    grad_q_.scale(attention.score.scale);
    rows.store<Result>(params_.grad_q.from_channel<Result>(work_.first_channel), grad_q_);
    if (params_.workspace.row_sums == nullptr || !leads_strip()) return;
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(row_sums_[half]);
      if (lane_in_quad() == 0 && rows.exists(half))
        params_.workspace.row_sum<kRecordQueries>(attention, work_.sequence, rows.head(half), work_.query) =
            sum;
    }
  }

  const Params& params_;
  const HeadTile<Config>& work_;
  Memory& memory_ = shared_memory<Memory, Config>();
  Queries q_{memory_.q, params_.q, work_};
  GradOut grad_out_{memory_.grad_out, params_.grad_out, work_};
  RowRules<Config> rules_[2] = {work_.own_rules(params_.attention, 0), work_.own_rules(params_.attention, 1)};
  RowTerms<kRecordQueries> terms_;
  Accumulator<Config::kSliceChannels> grad_q_{};
  /// Of dS; see backward/row_sums.cuh.
  float row_sums_[2] = {};
};

}  // namespace foveal::indexed
