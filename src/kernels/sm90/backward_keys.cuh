// The backward pass of a block that owns a tile of keys and streams the queries that see them, for every query
// head of the group. It computes dK and dV, or one of them where both would not fit in registers, and may add
// its share of dQ to sums in global memory.
//
// Scores are computed transposed (keys are rows), which leaves P^T and dS^T in registers in just the layout
// that dV += P^T dO and dK += dS^T Q need. Only dQ = dS K takes dS through shared memory.
#pragma once

#include "kernels/probabilities.cuh"
#include "kernels/sm90/persistent.cuh"
#include "kernels/tile_rules.cuh"
#include "kernels/tiles/store.cuh"

namespace foveal::sm90 {

template <class Config>
struct BackwardKeys {
  using Params = BackwardParams;
  using Element = typename Config::Element;

  static constexpr int kConsumers = Config::kTileKeys / kWarpgroupRows;
  static constexpr int kTileKeys = Config::kTileKeys;
  static constexpr int kTileQueries = Config::kTileQueries;
  static constexpr bool kGradQ = Config::kGradQ;
  static constexpr bool kGradK = Config::kGradK;
  static constexpr bool kGradV = Config::kGradV;
  static_assert(!kGradQ || (kGradK && kGradV && kConsumers == 2));

  using KTile = SharedTile<Element, kTileKeys, Config::kHeadSize>;
  using VTile = SharedTile<Element, kTileKeys, Config::kValueSize>;
  using QTile = SharedTile<Element, kTileQueries, Config::kHeadSize>;
  using GradOutTile = SharedTile<Element, kTileQueries, Config::kValueSize>;
  using Terms = QueryTerms<kTileQueries>;

  struct GradQStaging {
    /// Two, so that a warpgroup may write the next while the other still multiplies the last.
    SharedTile<Element, kTileKeys, kTileQueries> grad_scores[2];
    GradQSums sums;
  };

  struct Tiles {
    KTile k[Config::kOwnedStages];
    [[no_unique_address]] Optional<kGradK, VTile[Config::kOwnedStages]> v;
    QTile q[Config::kStreamedStages];
    GradOutTile grad_out[Config::kStreamedStages];
    [[no_unique_address]] Optional<kGradQ, GradQStaging> staging;
  };

  struct Barriers {
    /// V travels with K, and the terms with Q.
    RingBarriers<Config::kOwnedStages> k;
    RingBarriers<Config::kStreamedStages> q, grad_out;
    Terms terms[Config::kStreamedStages];

    FOVEAL_DEVICE void init(int warps) { k.init(warps), q.init(warps), grad_out.init(warps); }
  };

  /// What the loader and the consumers must agree on.
  struct Role {
    const Params& params;
    Tiles& shared;
    Terms* terms;
    Ring<KTile, Config::kOwnedStages> k;
    Ring<QTile, Config::kStreamedStages> q;
    Ring<GradOutTile, Config::kStreamedStages> grad_out;

    FOVEAL_DEVICE Role(const Params& params, Tiles& tiles, Barriers& barriers)
        : params(params), shared(tiles), terms(barriers.terms), k(tiles.k, barriers.k), q(tiles.q, barriers.q),
          grad_out(tiles.grad_out, barriers.grad_out) {}

    [[nodiscard]] FOVEAL_DEVICE auto query_tiles(const Work& work) const {
      const typename Config::Mask mask(params.attention.band, work.sequence);
      return mask.query_tiles({work.first_row, work.first_row + kTileKeys}, kTileQueries);
    }

    /// Calls visit(step, head) for each query tile and, within it, each head of the group.
    template <class Visit>
    FOVEAL_DEVICE void for_each_step(const Work& work, int steps, Visit visit) const {
      const int group_size = params.attention.group_size;
      int member = 0;
#pragma unroll 1
      for (int step = 0; step < steps;) {
        visit(step, work.head * group_size + member);
        if (++member == group_size) member = 0, ++step;
      }
    }

    [[nodiscard]] FOVEAL_DEVICE int first_record(const Work& work) const {
      return BackwardWorkspace::first_record<kTileQueries>(params.attention, work.sequence);
    }
  };

  struct Loader : Role {
    using Role::Role, Role::params, Role::k, Role::q, Role::grad_out;

    FOVEAL_DEVICE void load(const Work& work, NextItemRequest next) {
      const auto tiles = Role::query_tiles(work);
      if (tiles.steps() == 0) return next.send();
      if constexpr (Config::kPrefetch) prefetch_keys(work);
      const int loads = tiles.steps() * params.attention.group_size;
      int loaded = 0;
      Role::for_each_step(work, tiles.steps(), [&](int step, int head) {
        next.send_near_end(loaded, loads);
        load_queries(work, tiles.tile(step), head);
        // The previous item frees a stage of queries before it frees its keys.
        if (loaded++ == 0) load_keys(work);
      });
    }

   private:
    FOVEAL_DEVICE void prefetch_keys(const Work& work) const {
      const rules::Sequence& sequence = work.sequence;
      prefetch_tile<KTile>(params.k, params.k.origin(sequence, sequence.keys, work.head), work.first_row);
      if constexpr (kGradK) {
        prefetch_tile<VTile>(params.v, params.v.origin(sequence, sequence.keys, work.head), work.first_row);
      }
    }

    FOVEAL_DEVICE void load_keys(const Work& work) {
      const rules::Sequence& sequence = work.sequence;
      const TileOrigin k_origin = params.k.origin(sequence, sequence.keys, work.head);
      ptx::Mbarrier& filled = k.claim();
      filled.arrive_expecting(sizeof(KTile) + (kGradK ? sizeof(VTile) : 0));
      copy_tile(k.stage(), params.k, k_origin, work.first_row, filled);
      if constexpr (kGradK) {
        copy_tile(Role::shared.v.value[k.index()], params.v, params.v.origin(sequence, sequence.keys, work.head),
                  work.first_row, filled);
      }
      k.advance();
    }

    FOVEAL_DEVICE void load_queries(const Work& work, int tile, int head) {
      const rules::Sequence& sequence = work.sequence;
      const int record = Role::first_record(work) + tile * params.attention.query_heads + head;
      const TileOrigin q_origin = params.q.origin(sequence, sequence.queries, head);
      ptx::Mbarrier& filled = q.claim();
      filled.arrive_expecting(sizeof(QTile) + sizeof(Terms));
      copy_tile(q.stage(), params.q, q_origin, tile * kTileQueries, filled);
      ptx::load_bytes(ptx::shared_address(&Role::terms[q.index()]),
                      &params.workspace.template query_terms<kTileQueries>(record), sizeof(Terms), filled);
      q.advance();
      load_tile(grad_out, params.grad_out, params.grad_out.origin(sequence, sequence.queries, head),
                tile * kTileQueries);
    }
  };

  struct Consumer : Role {
    using Role::params, Role::shared, Role::k, Role::q, Role::grad_out;
    using Scores = Accumulator<kTileQueries>;

    Seat seat;
    u32 grad_scores_stage = 0;

    FOVEAL_DEVICE Consumer(const Params& params, Tiles& tiles, Barriers& barriers, Seat seat)
        : Role(params, tiles, barriers), seat(seat) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      Gradients gradients{};
      const auto tiles = Role::query_tiles(work);
      if (tiles.steps() > 0) {
        const int first_record = Role::first_record(work);
        k.wait();
        Role::for_each_step(work, tiles.steps(), [&](int step, int head) {
          const int tile = tiles.tile(step);
          accumulate(gradients, TileRules<Config>(params.attention, work.sequence, head),
                     {work.first_row + seat.row(), tile * kTileQueries}, tiles.partial(step),
                     first_record + tile * params.attention.query_heads + head);
        });
        k.release();
      }
      store(work, gradients);
    }

    /// Shared memory must outlive the last additions to dQ.
    FOVEAL_DEVICE void retire() const {
      if constexpr (kGradQ) ptx::wait_stores();
    }

   private:
    struct Gradients {
      Accumulator<Config::kHeadSize> k;
      Accumulator<Config::kValueSize> v;
    };

    FOVEAL_DEVICE void accumulate(Gradients& gradients, const TileRules<Config>& rules, TilePlace<true> place,
                                  bool partial, int record) {
      Scores scores;
      Scores grad_scores;
      start_product(scores, rows_of(k.stage(), seat.group_row()), rows_of(q.wait()));
      grad_out.wait();
      if constexpr (kGradK) {
        start_product(grad_scores, rows_of(shared.v.value[k.index()], seat.group_row()), rows_of(grad_out.stage()));
      }
      const ColumnTerms terms(Role::terms[q.index()]);

      finish<kGradK ? 1 : 0>(scores);
      const Scores dots = scores;
      rules.make_logits(scores, place, partial);
      make_probabilities(scores, rules.unit(), terms);
      Operand<Element, kTileQueries> weights;
      const auto start_grad_v = [&] {
        Scores kept = scores;
        rules.drop(kept, place);
        weights = to_operand<Element>(kept);
        start_adding_product(gradients.v, weights, columns_of(grad_out.stage()));
      };
      if constexpr (!kGradK) {
        q.release();
        start_grad_v();
        finish(gradients.v);
        grad_out.release();
        return;
      }

      constexpr bool kEarly = kGradV && Config::kOrder % 2 == 1;
      if constexpr (kEarly) start_grad_v();
      pin(scores);
      finish<kEarly ? 1 : 0>(grad_scores);
      if constexpr (!kGradV) grad_out.release();
      rules.differentiate(grad_scores, scores, dots, place, [&](int half, int slot) { return terms.mean(half, slot); });
      auto narrow_grad_scores = to_operand<Element>(grad_scores);
      if constexpr (kGradV && !kEarly) start_grad_v();
      const auto start_grad_k = [&] { start_adding_product(gradients.k, narrow_grad_scores, columns_of(q.stage())); };

      if constexpr (kGradQ) {
        auto& exchanged = shared.staging.value.grad_scores[grad_scores_stage ^= 1];
        exchanged.write_rows(seat.warp_row(), narrow_grad_scores);
        if constexpr (Config::kOrder / 2 == 1) start_grad_k();
        ptx::fence_async_proxy();
        ptx::sync_threads(1, kConsumers * ptx::kWarpgroupSize);
        Accumulator<GradQSums::kColumns> grad_q;
        start_product(grad_q, columns_of(exchanged, GradQSums::first_row(kTileQueries, seat.group())),
                      columns_of(k.stage(), GradQSums::first_column(kTileQueries, seat.group())));
        if constexpr (Config::kOrder / 2 == 1) {
          finish<1>(gradients.v, gradients.k);
          grad_out.release();
          q.release();
          finish(grad_q);
          add_grad_q(grad_q, record);
        } else {
          start_grad_k();
          finish<2>(gradients.v);
          grad_out.release();
          finish<1>(grad_q);
          add_grad_q(grad_q, record);
          finish(gradients.k);
          q.release();
        }
      } else {
        start_grad_k();
        if constexpr (kGradV) {
          finish<1>(gradients.v);
          grad_out.release();
        }
        finish(gradients.k);
        q.release();
      }
    }

    /// Each warp hands its own rows to the copy engine, so no barrier is needed.
    FOVEAL_DEVICE void add_grad_q(const Accumulator<GradQSums::kColumns>& grad_q, int record) const {
      GradQSums::WarpRows& staged = shared.staging.value.sums.warps[seat.warp];
      ptx::wait_store_sources();
      ptx::sync_warp();
      FOVEAL_UNROLL
      for (int i = 0; i < GradQSums::kColumns / 8; ++i) {
        const float* four = &grad_q.values[4 * i];
        *reinterpret_cast<Vector<float, 4>*>(staged.values[i][ptx::lane()]) = {{four[0], four[1], four[2], four[3]}};
      }
      ptx::fence_async_proxy();
      ptx::sync_warp();
      if (ptx::elect_one()) {
        ptx::add_floats(&params.workspace.grad_q_sums[record].warps[seat.warp], ptx::shared_address(&staged),
                        sizeof(staged));
        ptx::commit_stores();
      }
    }

    FOVEAL_DEVICE void store(const Work& work, Gradients& gradients) const {
      using Result = typename Config::Result;
      const rules::Sequence sequence = work.sequence;
      const int head = work.head;
      const int row = work.first_row + seat.row();
      if constexpr (kGradV) {
        gradients.v.scale(TileRules<Config>(params.attention, sequence, head).dropout_gain());
        store_rows<Result>(params.grad_v, sequence, sequence.keys, head, row, gradients.v);
      }
      if constexpr (kGradK) {
        gradients.k.scale(params.attention.score.scale);
        store_rows<Result>(params.grad_k, sequence, sequence.keys, head, row, gradients.k);
      }
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<BackwardKeys>(params); }
};

}  // namespace foveal::sm90
