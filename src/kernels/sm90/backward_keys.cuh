// The backward pass of a block that owns a tile of keys and streams the queries that see them, for every
// query head of the group. It computes dK and dV, or one of them where both would not fit in registers, and
// may add its share of dQ and of the biases' gradients to sums in global memory.
//
// Scores are computed transposed (keys are rows), which leaves P^T and dS^T in registers in just the layout
// that dV += P^T dO and dK += dS^T Q need. Only dQ = dS K takes dS through shared memory.
#pragma once

#include "kernels/key_gradients.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/sm90/early_terms.cuh"
#include "kernels/sm90/grad_q_exchange.cuh"
#include "kernels/sm90/persistent.cuh"
#include "kernels/sm90/staged_bias.cuh"

namespace foveal::sm90 {

template <class Config>
struct BackwardKeys {
  using Params = BackwardParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = Config::kTileKeys / kWarpgroupRows;
  static constexpr int kTileQueries = Config::kTileQueries;
  static constexpr bool kGradQ = Config::kGradQ;
  static constexpr bool kGradK = Config::kGradK;
  static constexpr bool kGradV = Config::kGradV;
  static constexpr bool kEarlyTerms = Config::kEarlyTerms;
  static_assert(!kGradQ || (kGradK && kGradV && kConsumers == 2));

  using KTile = SharedTile<Element, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, Config::kTileKeys, Config::kValueSize>;
  using QTile = SharedTile<Element, kTileQueries, Config::kHeadSize>;
  using GradOutTile = SharedTile<Element, kTileQueries, Config::kValueSize>;
  using Terms = QueryTerms<kTileQueries>;
  using Exchange = GradQExchange<Config>;

  /// dV alone needs no V.
  struct VTiles {
    VTile v[Config::kOwnedStages];
  };

  struct Tiles : IfPresent<kGradK, VTiles>,
                 IfPresent<kGradQ, typename Exchange::Tiles>,
                 StagedBias<Config>::Tiles {
    KTile k[Config::kOwnedStages];
    QTile q[kStreamedStages];
    GradOutTile grad_out[kStreamedStages];
  };

  struct Barriers {
    /// V travels with K; the step and its terms travel with Q.
    RingBarriers<Config::kOwnedStages> k;
    RingBarriers<kStreamedStages> q, grad_out;
    typename StagedBias<Config>::Barriers bias;
    typename Exchange::Barriers exchange;
    Step steps[kStreamedStages];
    Terms terms[kStreamedStages];

    FOVEAL_DEVICE void init(int warps) {
      k.init(warps), q.init(warps), grad_out.init(warps), bias.init(warps), exchange.init(warps, warps);
    }
  };

  /// The rings, as the loader and each consumer warp see them.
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

  struct Loader : Role {
    using Role::Role, Role::params, Role::tiles, Role::barriers, Role::k, Role::q, Role::grad_out, Role::bias;

    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      const rules::Sequence& sequence = work.sequence;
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
      const TileOrigin k_origin = params.k.origin(sequence, sequence.keys, work.head);
      const TileOrigin v_origin = params.v.origin(sequence, sequence.keys, work.head);
      KTile& k_tile = k.claim();
      k.publish_copies(sizeof(KTile) + (kGradK ? sizeof(VTile) : 0), [&](ptx::Mbarrier& barrier) {
        copy_tile(k_tile, params.k, k_origin, work.first_row, barrier);
        if constexpr (kGradK) copy_tile(tiles.v[k.index()], params.v, v_origin, work.first_row, barrier);
      });
    }
  };

  struct Consumer : Role {
    using Role::params, Role::tiles, Role::barriers, Role::k, Role::q, Role::grad_out, Role::bias;
    using Scores = Accumulator<kTileQueries>;

    Seat seat;
    IfPresent<kGradQ, Exchange> exchange;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, Seat seat)
        : Role(params, tiles, barriers), seat(seat), exchange(make_exchange()) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      Gradients gradients{};
      if (work.steps > 0) {
        k.wait();
        int record = kNoRecord;
        FOVEAL_NO_UNROLL
        for (int steps = work.steps; steps > 0; --steps) record = accumulate(work, gradients, record);
        finish_keys(record);
      }
      gradients.k.scale(params.attention.score.scale);
      gradients.v.scale(dropout_gain<Config>(params.attention));
      store_key_gradients<Config>(params.key_gradients, work, seat.row(), gradients.k, gradients.v);
    }

    /// Shared memory must outlive the last additions to dQ.
    FOVEAL_DEVICE void retire() const {
      if constexpr (kGradQ) ptx::wait_stores();
    }

   private:
    static constexpr int kNoRecord = -1;

    struct Gradients {
      Accumulator<Config::kHeadSize> k;
      Accumulator<Config::kValueSize> v;
    };

    FOVEAL_DEVICE IfPresent<kGradQ, Exchange> make_exchange() const {
      if constexpr (kGradQ) {
        return {Exchange(tiles, barriers.exchange, seat)};
      } else {
        return {};
      }
    }

    /// One step. Returns its record in the workspace, and takes that of the step before, whose dQ is still
    /// due.
    FOVEAL_DEVICE int accumulate(const Work& work, Gradients& gradients, int previous_record) {
      Scores scores;
      Scores grad_scores;
      const auto queries = rows_of(q.wait());
      if constexpr (!kEarlyTerms) start_product(scores, rows_of(k.stage(), seat.group_row()), queries);
      const Step step = barriers.steps[q.index()];
      const EarlyTerms<kTileQueries, kEarlyTerms> terms(barriers.terms[q.index()]);
      TileRules<Config, true> rules(params.attention, work.sequence, step.head, work.first_row + seat.row());
      if constexpr (kEarlyTerms) start_product(scores, rows_of(k.stage(), seat.group_row()), queries);
      grad_out.wait();
      if constexpr (kGradK) {
        start_product(grad_scores, rows_of(tiles.v[k.index()], seat.group_row()), rows_of(grad_out.stage()));
      }
      rules.prepare(step);

      finish<kGradK ? 1 : 0>(scores);
      rules.make_logits(scores, bias.reader(seat));
      bias.release();
      make_probabilities(&scores, logit_unit<Config>(params.attention), terms);

      Operand<Element, kTileQueries> grad_dots;
      if constexpr (kGradK) {
        pin(scores);
        // ptxas would move `finish` ahead of the exponentials, but it moves nothing across a barrier's loop.
        if constexpr (Config::kOverlapsExponentials) grad_out.wait();
        finish(grad_scores);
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
      if constexpr (kGradV) start_adding_product(gradients.v, weights, columns_of(grad_out.stage()));
      if constexpr (kGradQ) {
        exchange.share(grad_dots);
        exchange.start(grad_q, k.stage(), previous_record != kNoRecord);
      }
      if constexpr (kGradK) start_adding_product(gradients.k, grad_dots, columns_of(q.stage()));
      if constexpr (kGradV) {
        finish<kGradK ? 1 : 0>(gradients.v);
        grad_out.release();
      }
      if constexpr (kGradQ) {
        pin(grad_q);
        if (previous_record != kNoRecord) exchange.add(grad_q, params.workspace.grad_q_sums[previous_record]);
      }
      if constexpr (kGradK) {
        finish(gradients.k);
        q.release();
      }
      return step.record;
    }

    /// The last step's dQ is the last use of the keys.
    FOVEAL_DEVICE void finish_keys(int record) {
      typename Exchange::GradQ grad_q;
      if constexpr (kGradQ) {
        exchange.start(grad_q, k.stage(), true);
        finish(grad_q);
      }
      k.release();
      if constexpr (kGradQ) exchange.add(grad_q, params.workspace.grad_q_sums[record]);
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, BackwardKeys>(params); }
};

}  // namespace foveal::sm90
