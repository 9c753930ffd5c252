// The backward pass of a block that owns a tile of keys and streams the queries that see them, for every
// query head of the group. It computes dK and dV, and may add its share of dQ and of the biases' gradients
// to sums in global memory.
//
// Scores are computed transposed (keys are rows), which leaves P^T and dS^T in registers in just the layout
// that dV += P^T dO and dK += dS^T Q need. Only dQ = dS K takes dS through shared memory.
//
// Each warpgroup has 64 keys of its own, unless dK and dV would not fit in its registers together. Then the
// two are paired on the same keys: one computes the scores and dV, and the other, given those scores, dK.
#pragma once

#include "kernels/backward/key_gradients.cuh"
#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/early_terms.cuh"
#include "kernels/families/sm90/fused_passes.cuh"
#include "kernels/families/sm90/grad_q_exchange.cuh"
#include "kernels/families/sm90/score_exchange.cuh"
#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/families/sm90/staged_bias.cuh"
#include "kernels/families/sm90/unused_keys.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"

namespace foveal::sm90 {

template <DkDvConfig Config>
struct BackwardDkDv {
  using Params = BackwardParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = 2;
  static constexpr bool kPaired = Config::kPaired;
  static constexpr int kTileQueries = Config::kTileQueries;
  static constexpr bool kGradQ = Config::kGradQ;
  static constexpr bool kEarlyTerms = Config::kEarlyTerms;
  static_assert(Config::kTileKeys == (kPaired ? 1 : kConsumers) * kWarpgroupRows && !(kGradQ && kPaired));

  using KTile = SharedTile<Element, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, Config::kTileKeys, Config::kValueSize>;
  using QTile = SharedTile<Element, kTileQueries, Config::kHeadSize>;
  using GradOutTile = SharedTile<Element, kTileQueries, Config::kValueSize>;
  using Terms = QueryTerms<kTileQueries>;
  using Exchange = GradQExchange<Config>;

  struct Tiles : IfPresent<kPaired, typename ScoreExchange<kTileQueries>::Tiles>,
                 IfPresent<kGradQ, typename Exchange::Tiles>,
                 StagedBias<Config>::Tiles {
    KTile k[Config::kOwnedStages];
    VTile v[Config::kOwnedStages];
    QTile q[kStreamedStages];
    GradOutTile grad_out[kStreamedStages];
  };

  struct Barriers {
    /// V travels with K; the step and its terms travel with Q.
    RingBarriers<Config::kOwnedStages> k;
    RingBarriers<kStreamedStages> q, grad_out;
    typename StagedBias<Config>::Barriers bias;
    /// For the exchange of dS, or for that of the scores.
    RingBarriers<2> exchange;
    ptx::Mbarrier retired;
    Step steps[kStreamedStages];
    Terms terms[kStreamedStages];

    FOVEAL_DEVICE void init(int warps) {
      k.init(warps), q.init(warps), grad_out.init(warps), bias.init(warps);
      kPaired ? exchange.init(warps / 2, warps / 2) : exchange.init(warps, warps);
      if constexpr (Config::kFusedPasses) retired.init(warps);
    }
  };

  /// The rings, as the producer and each consumer warp see them.
  struct Role {
    const Params& params;
    Tiles& tiles;
    Barriers& barriers;
    Ring<KTile, Config::kOwnedStages> k;
    Ring<QTile, kStreamedStages> q;
    Ring<GradOutTile, kStreamedStages> grad_out;
    StagedBias<Config> bias;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          tiles(tiles),
          barriers(barriers),
          k(tiles.k, barriers.k),
          q(tiles.q, barriers.q),
          grad_out(tiles.grad_out, barriers.grad_out),
          bias(tiles, barriers.bias) {}
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::tiles, Role::barriers, Role::k, Role::q, Role::grad_out, Role::bias;

    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      const rules::Sequence& sequence = work.sequence;
      if constexpr (Config::kFusedPasses) {
        if (index == 0) FusedPasses<Config>(params).await_preprocessed(work);
      }
      step.record =
          BackwardWorkspace::record<kTileQueries>(params.attention, sequence, step.head, step.first_row);
      const TileOrigin q_origin = params.q.origin(sequence, sequence.queries, step.head);
      const BackwardWorkspace& workspace = params.workspace;
      const Terms& terms = workspace.query_terms<kTileQueries>(step.record);
      QTile& q_tile = q.claim();
      q.publish_copies(sizeof(QTile) + sizeof(Terms), barriers.steps, step, [&](ptx::Mbarrier& barrier) {
        copy_tile(q_tile, params.q, q_origin, step.first_row, barrier);
        ptx::load_bytes(ptx::shared_address(&barriers.terms[q.index()]), &terms, sizeof(Terms), barrier);
      });
      bias.load(params.bias, work, step);
      load_tile(grad_out, params.grad_out, params.grad_out.origin(sequence, sequence.queries, step.head),
                step.first_row);
      // The previous item frees a stage of queries before it frees its keys.
      if (index == 0) load_keys(work);
    }

   private:
    FOVEAL_DEVICE void load_keys(const Work& work) {
      const rules::Sequence& sequence = work.sequence;
      const TileOrigin k_origin = params.k.origin(sequence, loaded_keys(work), work.head);
      const TileOrigin v_origin = params.v.origin(sequence, loaded_keys(work), work.head);
      KTile& k_tile = k.claim();
      k.publish_copies(sizeof(KTile) + sizeof(VTile), [&](ptx::Mbarrier& barrier) {
        copy_tile(k_tile, params.k, k_origin, work.first_row, barrier);
        copy_tile(tiles.v[k.index()], params.v, v_origin, work.first_row, barrier);
      });
    }
  };

  /// A consumer warpgroup that computes dK, dV or both. Whichever has dV computes the scores.
  template <bool kGradK, bool kGradV>
  struct Worker : Role {
    using Role::params, Role::tiles, Role::barriers, Role::k, Role::q, Role::grad_out, Role::bias;
    using Scores = Accumulator<kTileQueries>;

    WarpCoords coords;
    IfPresent<kGradQ, Exchange> exchange;
    IfPresent<kPaired, ScoreExchange<kTileQueries>> partner;

    FOVEAL_DEVICE Worker(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers),
          coords(coords),
          exchange(if_present<kGradQ, Exchange>(tiles, barriers.exchange, coords)),
          partner(if_present<kPaired, ScoreExchange<kTileQueries>>(tiles, barriers.exchange)) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      Gradients gradients{};
      if (work.steps > 0) {
        clear_unused_keys(work, work.first_row, k.wait(), tiles.v[k.index()]);
        grad_out.keep_pace_with(q);
        Carry<Config::kHeadSize> carry_k;
        Carry<Config::kValueSize> carry_v;
        int record = kNoRecord;
        FOVEAL_NO_UNROLL
        for (int left = work.steps - 1; left >= 0; --left) {
          record = accumulate(work, gradients, record);
          const Progress<kTileQueries> progress{work.steps, left};
          if constexpr (kGradK) carry_over(carry_k, gradients.k, progress);
          if constexpr (kGradV) carry_over(carry_v, gradients.v, progress);
        }
        finish_keys(record);
      }
      gradients.k.scale(params.attention.score.scale);
      gradients.v.scale(dropout_gain<Config>(params.attention));
      store_key_gradients<Config, kGradK, kGradV>(params.key_gradients, work, coords.row(), gradients.k,
                                                  gradients.v);
      if constexpr (Config::kFusedPasses) FusedPasses<Config>(params).report_finished(work);
    }

    /// Shared memory must outlive the last additions to dQ.
    FOVEAL_DEVICE void retire() const {
      if constexpr (kGradQ) ptx::wait_stores();
      if constexpr (Config::kFusedPasses) {
        if (ptx::elect_one()) barriers.retired.arrive();
      }
    }

   private:
    static constexpr int kNoRecord = -1;

    struct Gradients {
      Accumulator<Config::kHeadSize> k;
      Accumulator<Config::kValueSize> v;
    };

    /// One step. Returns its record in the workspace, and takes that of the step before, whose dQ is still
    /// due.
    FOVEAL_DEVICE int accumulate(const Work& work, Gradients& gradients, int previous_record) {
      Scores scores;
      Scores grad_scores;
      const auto queries = rows_of(q.wait());
      if constexpr (kGradV && !kEarlyTerms)
        mma_async(scores, rows_of(k.stage(), coords.group_row()), queries);
      const Step step = barriers.steps[q.index()];
      const EarlyTerms<kTileQueries, kEarlyTerms> terms(barriers.terms[q.index()]);
      TileRules<Config, true> rules(params.attention, work.sequence, step.head,
                                    work.first_row + coords.row());
      if constexpr (kGradV && kEarlyTerms) mma_async(scores, rows_of(k.stage(), coords.group_row()), queries);
      if constexpr (kPaired && kGradK) partner.receive(scores);
      grad_out.wait();
      if constexpr (kGradK) {
        mma_async(grad_scores, rows_of(tiles.v[k.index()], coords.group_row()), rows_of(grad_out.stage()));
      }
      rules.prepare(step);

      if constexpr (kGradV) mma_wait<kGradK ? 1 : 0>(scores);
      if constexpr (kPaired && kGradV) partner.send(scores);
      rules.make_logits(scores, bias.reader(coords));
      bias.release();
      make_probabilities(&scores, logit_unit<Config>(params.attention), terms);

      Operand<Element, kTileQueries> grad_dots;
      if constexpr (kGradK) {
        fence_operand(scores);
        // ptxas would move `mma_wait` ahead of the exponentials, but it moves nothing across a barrier's
        // loop.
        if constexpr (Config::kOverlapsExponentials) grad_out.wait();
        mma_wait(grad_scores);
        if constexpr (!kGradV) grad_out.release();
        rules.differentiate_softmax(grad_scores, scores, terms);
        rules.add_bias_gradients(grad_scores, params.workspace.bias_sums);
        rules.differentiate_score(grad_scores);
        grad_dots = to_operand<Element>(grad_scores);
      } else {
        q.release();
      }

      rules.drop(scores);
      auto weights = to_operand<Element>(scores);
      typename Exchange::GradQ grad_q;
      if constexpr (kGradV) mma_accumulate_async(gradients.v, weights, columns_of(grad_out.stage()));
      if constexpr (kGradQ) {
        exchange.share(grad_dots);
        exchange.start(grad_q, k.stage(), previous_record != kNoRecord);
      }
      if constexpr (kGradK) mma_accumulate_async(gradients.k, grad_dots, columns_of(q.stage()));
      if constexpr (kGradV) {
        mma_wait<kGradK ? 1 : 0>(gradients.v);
        grad_out.release();
      }
      if constexpr (kGradQ) {
        fence_operand(grad_q);
        if (previous_record != kNoRecord) exchange.add(grad_q, params.workspace.grad_q_sums[previous_record]);
      }
      if constexpr (kGradK) {
        mma_wait(gradients.k);
        q.release();
      }
      return step.record;
    }

    /// The last step's dQ is the last use of the keys.
    FOVEAL_DEVICE void finish_keys(int record) {
      typename Exchange::GradQ grad_q;
      if constexpr (kGradQ) {
        exchange.start(grad_q, k.stage(), true);
        mma_wait(grad_q);
      }
      k.release();
      if constexpr (kGradQ) exchange.add(grad_q, params.workspace.grad_q_sums[record]);
    }
  };

  /// Both warpgroups sit on the same rows.
  struct Pair {
    Worker<false, true> values;
    Worker<true, false> keys;
    bool computes_values;

    FOVEAL_DEVICE Pair(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : values(params, tiles, barriers, {coords.warp % kWarpsInGroup}),
          keys(params, tiles, barriers, {coords.warp % kWarpsInGroup}),
          computes_values(coords.group() == 0) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      computes_values ? values.compute(work) : keys.compute(work);
    }
    FOVEAL_DEVICE void retire() const {}
  };

  using Consumer = Either<kPaired, Pair, Worker<true, true>>;

  FOVEAL_DEVICE static void run_spare_warp(const Params& params, const Barriers& barriers) {
    if constexpr (Config::kFusedPasses) FusedPasses<Config>(params).run(barriers.retired);
  }

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, BackwardDkDv>(params); }
};

}  // namespace foveal::sm90
