// The dQ kernel. A block owns a tile of queries and streams the keys and values that they see:
//
//   S = Q K^T      P = exp(S - LSE)      dP = dO V^T      dS = P * (dP - delta)      dQ += dS K
//
// It repeats two products of the dK/dV kernel, but it sums in registers and in a fixed order, with no fp32
// buffer.
#pragma once

#include "kernels/backward/delta.cuh"
#include "kernels/backward/epilogue.cuh"
#include "kernels/backward/probabilities.cuh"
#include "kernels/backward/query_stats.cuh"
#include "kernels/backward/row_sums.cuh"
#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/skeleton.cuh"
#include "kernels/families/sm90/staged_bias.cuh"
#include "kernels/families/sm90/unused_keys.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/tiles/carry.cuh"

namespace foveal::sm90 {

template <DqConfig Config>
struct BackwardDq {
  using Params = DqParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = Config::kTileQueries / kWarpgroupRows;

  using KTile = SharedTile<Element, Config::kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, Config::kTileKeys, Config::kValueSize>;

  struct Owned {
    SharedTile<Element, Config::kTileQueries, Config::kHeadSize> q;
    SharedTile<Element, Config::kTileQueries, Config::kValueSize> grad_out;
  };

  struct Tiles : StagedBias<Config>::Tiles {
    Owned owned[Config::kOwnedStages];
    KTile k[kStreamedStages];
    VTile v[kStreamedStages];
  };

  struct Barriers {
    RingBarriers<Config::kOwnedStages> owned;
    RingBarriers<kStreamedStages> k, v;
    typename StagedBias<Config>::Barriers bias;
    /// Travels with K.
    Step steps[kStreamedStages];

    FOVEAL_DEVICE void init(int warps) { owned.init(warps), k.init(warps), v.init(warps), bias.init(warps); }
  };

  /// The rings, as the producer and each consumer warp see them.
  struct Role {
    const Params& params;
    Step* steps;
    Ring<Owned, Config::kOwnedStages> owned;
    Ring<KTile, kStreamedStages> k;
    Ring<VTile, kStreamedStages> v;
    StagedBias<Config> bias;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params),
          steps(barriers.steps),
          owned(tiles.owned, barriers.owned),
          k(tiles.k, barriers.k),
          v(tiles.v, barriers.v),
          bias(tiles, barriers.bias) {}
  };

  struct Producer : Role {
    using Role::Role, Role::params, Role::steps, Role::owned, Role::k, Role::v, Role::bias;

    FOVEAL_DEVICE void load(const Work& work, Step step, int index) {
      const rules::Sequence& sequence = work.sequence;
      const int key_head = work.head / params.attention.group_size;
      load_step(k, steps, step, params.k, params.k.origin(sequence, loaded_keys(work), key_head));
      load_tile(v, params.v, params.v.origin(sequence, loaded_keys(work), key_head), step.first_row);
      // The previous item frees a stage of keys before it frees its queries.
      if (index == 0) load_queries(work);
      bias.load(params.bias, work, step);
    }

   private:
    FOVEAL_DEVICE void load_queries(const Work& work) {
      const rules::Sequence& sequence = work.sequence;
      const TileOrigin q_origin = params.q.origin(sequence, sequence.queries, work.head);
      const TileOrigin grad_out_origin = params.grad_out.origin(sequence, sequence.queries, work.head);
      Owned& stage = owned.claim();
      owned.publish_copies(sizeof(Owned), [&](ptx::Mbarrier& barrier) {
        copy_tile(stage.q, params.q, q_origin, work.first_row, barrier);
        copy_tile(stage.grad_out, params.grad_out, grad_out_origin, work.first_row, barrier);
      });
      // For delta. These loops are slow enough to delay the copies, so they come last.
      prefetch_rows<typename Config::Out>(params.term_sources.out, sequence, work.head, work.first_row,
                                          Config::kTileQueries);
      prefetch_rows<unsigned char>(params.term_sources.residual, sequence, work.head, work.first_row,
                                   Config::kTileQueries);
    }
  };

  struct Consumer : Role {
    using Role::params, Role::steps, Role::owned, Role::k, Role::v, Role::bias;
    using GradQ = Accumulator<Config::kHeadSize>;
    using Terms = RowTerms<Config::kTermsQueries>;

    WarpCoords coords;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      const Terms terms = find_terms(work);
      GradQ grad_q{};
      RowSums<Config> row_sums;
      if (work.steps > 0) accumulate(work, terms, grad_q, row_sums);
      row_sums.store(params.attention, params.workspace, params.term_sources.grad_lse, work, coords.row());
      store_query_gradients<Config>(params, work, coords.row(), grad_q);
    }

    FOVEAL_DEVICE void retire() const {}

   private:
    /// delta = rowsum(dO * O). This kernel runs first and shares it, which saves the preprocess kernel.
    FOVEAL_DEVICE Terms find_terms(const Work& work) const {
      const rules::Sequence sequence = work.sequence;
      const int row = work.first_row + coords.row();
      const auto stats = QueryStats::read_in_quad<2>(params.term_sources, sequence, work.head, row);
      float deltas[2];
      compute_deltas<Config, 160>(deltas, params.term_sources, params.attention.dropout, sequence, work.head,
                                  row);
      Terms terms;
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) terms.set(half, stats.of_lane_in_quad(half).terms(deltas[half]));
      if (work.part.index > 0) return terms;
      terms.share(params.attention, params.workspace, sequence, work.head, row);
      // Records that do not divide a tile may reach past the last one. Those rows get the terms of padding.
      if (Config::kTileQueries % Config::kTermsQueries != 0 &&
          work.first_row + Config::kTileQueries >= sequence.queries.length)
        Terms().share(params.attention, params.workspace, sequence, work.head, row + Config::kTileQueries);
      return terms;
    }

    FOVEAL_DEVICE void accumulate(const Work& work, const Terms& terms, GradQ& grad_q,
                                  RowSums<Config>& row_sums) {
      const int row = work.first_row + coords.row();
      TileRules<Config, false> rules(params.attention, work.sequence, work.head, row);
      const Owned& mine = owned.wait();
      Carry<Config::kHeadSize> carry;
      FOVEAL_NO_UNROLL
      for (int steps_left = work.steps; steps_left > 0; --steps_left) {
        // Tiles come last to first, so only that one can begin with keys that are not in use.
        if (steps_left == 1 && work.keys_in_use.begin > 0) {
          k.wait(), v.wait();
          clear_unused_keys(work, steps[k.index()].first_row, k.stage(), v.stage());
        }
        Accumulator<Config::kTileKeys> scores;
        Accumulator<Config::kTileKeys> grad_p;
        mma_async(scores, rows_of(mine.q, coords.group_row()), rows_of(k.wait()));  // S = Q K^T
        const Step step = steps[k.index()];
        mma_async(grad_p, rows_of(mine.grad_out, coords.group_row()), rows_of(v.wait()));  // dP = dO V^T
        rules.prepare(step);

        mma_wait<1>(scores);
        rules.make_logits(scores, bias.reader(coords));
        bias.release();
        make_probabilities(&scores, logit_unit<Config>(params.attention), terms);  // P = exp(S - LSE)

        mma_wait(grad_p);
        v.release();
        if (steps_left == 1) owned.release();
        rules.differentiate_softmax(grad_p, scores, terms);  // dS = P * (dP - delta), in place
        row_sums.differentiate_function(rules, grad_p, scores, params.workspace.captured_sums);
        rules.differentiate_score(grad_p);
        auto grad_s = to_operand<Element>(grad_p);
        mma_accumulate_async(grad_q, grad_s, columns_of(k.stage()));  // dQ += dS K
        mma_wait(grad_q);
        k.release();
        carry_over(carry, grad_q, Progress<Config::kTileKeys>{work.steps, steps_left - 1});
      }
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, BackwardDq>(params); }
};

}  // namespace foveal::sm90
