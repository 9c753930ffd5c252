// The shared memory of the dK/dV kernel, and the producer that fills it. K and V stay for a whole item, while
// Q, dO and the queries' LSE and delta stream past.
#pragma once

#include "kernels/families/sm90/fused_passes.cuh"
#include "kernels/families/sm90/grad_q_exchange.cuh"
#include "kernels/families/sm90/score_exchange.cuh"
#include "kernels/families/sm90/staged_bias.cuh"
#include "kernels/families/sm90/stored/writer.cuh"
#include "kernels/families/sm90/unused_keys.cuh"

namespace foveal::sm90 {

template <class Config>
struct DkDvPipeline {
  using Params = DkDvParams;
  using Element = typename Config::Element;

  static constexpr int kTileQueries = Config::kTileQueries;

  using KTile = SharedTile<Element, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, Config::kTileKeys, Config::kValueSize>;
  using QTile = SharedTile<Element, kTileQueries, Config::kHeadSize>;
  using GradOutTile = SharedTile<Element, kTileQueries, Config::kValueSize>;
  using Terms = QueryTerms<kTileQueries>;

  struct Tiles : IfPresent<Config::kPaired, typename ScoreExchange<kTileQueries>::Tiles>,
                 IfPresent<Config::kGradQ, typename GradQExchange<Config>::Tiles>,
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
      const int exchanging = Config::kPaired ? warps / 2 : warps;
      exchange.init(exchanging, exchanging * ptx::kWarpSize);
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

    stored::StepPanels<Config> panels{};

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
      if constexpr (Config::kStoresGradScores) {
        if (index == 0) panels.begin(params, work);
        step.record = panels.of(params, work, step);
      }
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
};

}  // namespace foveal::sm90
