// The dK/dV kernel. A block owns a tile of keys and streams the queries that see them, for every query head
// of the GQA group:
//
//   S^T = K Q^T      P^T = exp(S^T - LSE)            dV += P^T dO
//   dP^T = V dO^T    dS^T = P^T * (dP^T - delta)     dK += dS^T Q      and perhaps dQ += dS K
//
// Transposed scores (keys are rows) leave P^T and dS^T in registers in just the layout that dV and dK need.
// Only dQ takes dS through shared memory.
//
// The two consumer warpgroups follow one of three schedules, each written out below.
#pragma once

#include "kernels/families/sm90/config.cuh"
#include "kernels/families/sm90/dkdv_consumer.cuh"

namespace foveal::sm90 {

template <DkDvConfig Config>
struct BackwardDkDv : DkDvPipeline<Config> {
  using Params = DkDvParams;
  using typename DkDvPipeline<Config>::Tiles;
  using typename DkDvPipeline<Config>::Barriers;
  using Base = DkDvConsumer<Config>;
  using Scores = typename Base::Scores;
  using Sums = KeyGradientSums<Config>;

  static constexpr int kConsumers = 2;
  static_assert(Config::kTileKeys == (Config::kPaired ? 1 : kConsumers) * kWarpgroupRows);
  static_assert(!(Config::kGradQ && Config::kPaired));

  /// Each warpgroup computes dK and dV of its own 64 keys. A later kernel makes dQ, either from the dS that
  /// this stores or by computing dS again.
  struct KeysOnly : Base {
    using Base::Base, Base::k, Base::q, Base::grad_out;

    FOVEAL_DEVICE void compute(const Work& work) {
      this->template run_item<true, true>(work, [&](Sums& sums) { step(work, sums); }, [&] { k.release(); });
    }

    FOVEAL_DEVICE void step(const Work& work, Sums& sums) {
      Scores scores;
      Scores grad_p;
      auto terms = this->start_scores(scores, work);  // S^T = K Q^T
      this->start_grad_p(grad_p);                     // dP^T = V dO^T
      terms.rules.prepare(terms.step);

      mma_wait<1>(scores);
      this->recompute_p(scores, terms);  // P^T = exp(S^T - LSE)
      this->wait_grad_p(grad_p, scores);
      auto grad_s = this->grad_scores(grad_p, scores, terms);  // dS^T = P^T * (dP^T - delta)
      auto p = Base::dropped(scores, terms);

      mma_accumulate_async(sums.v, p, columns_of(grad_out.stage()));  // dV += P^T dO
      mma_accumulate_async(sums.k, grad_s, columns_of(q.stage()));    // dK += dS^T Q
      this->store_for_grad_q(grad_s, terms);
      mma_wait<1>(sums.v);
      grad_out.release();
      mma_wait(sums.k);
      q.release();
    }

    FOVEAL_DEVICE void retire() const {}
  };

  /// The same, with dQ. Each step multiplies the dS of the step before, so that neither warpgroup waits for
  /// the other's half of it; see grad_q_exchange.cuh.
  struct WithGradQ : Base {
    using Base::params, Base::barriers, Base::k, Base::q, Base::grad_out;
    using Exchange = GradQExchange<Config>;

    static constexpr int kNoRecord = Exchange::kNoRecord;

    Exchange exchange;

    FOVEAL_DEVICE WithGradQ(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Base(params, tiles, barriers, coords), exchange(tiles, barriers.exchange, coords) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      int record = kNoRecord;
      this->template run_item<true, true>(
          work, [&](Sums& sums) { record = step(work, sums, record); }, [&] { add_last_grad_q(record); });
      if constexpr (Config::kFusedPasses) FusedPasses<Config>(params).report_finished(work);
    }

    /// Takes the workspace record of the step before, whose dQ is still due, and returns its own.
    FOVEAL_DEVICE int step(const Work& work, Sums& sums, int previous_record) {
      Scores scores;
      Scores grad_p;
      auto terms = this->start_scores(scores, work);  // S^T = K Q^T
      this->start_grad_p(grad_p);                     // dP^T = V dO^T
      terms.rules.prepare(terms.step);

      mma_wait<1>(scores);
      this->recompute_p(scores, terms);  // P^T = exp(S^T - LSE)
      this->wait_grad_p(grad_p, scores);
      auto grad_s = this->grad_scores(grad_p, scores, terms);  // dS^T = P^T * (dP^T - delta)
      auto p = Base::dropped(scores, terms);

      typename Exchange::GradQ grad_q;
      mma_accumulate_async(sums.v, p, columns_of(grad_out.stage()));  // dV += P^T dO
      exchange.send(params.workspace.grad_q_sums);
      exchange.share(grad_s);
      exchange.start(grad_q, k.stage(), previous_record != kNoRecord);  // dQ = dS K, one step late
      mma_accumulate_async(sums.k, grad_s, columns_of(q.stage()));      // dK += dS^T Q
      mma_wait<1>(sums.v);
      grad_out.release();
      fence_operand(grad_q);
      if (previous_record != kNoRecord) exchange.stage(grad_q, previous_record);
      mma_wait(sums.k);
      q.release();
      return terms.step.record;
    }

    FOVEAL_DEVICE void add_last_grad_q(int record) {
      typename Exchange::GradQ grad_q;
      exchange.start(grad_q, k.stage(), true);  // dQ = dS K
      exchange.send(params.workspace.grad_q_sums);
      mma_wait(grad_q);
      k.release();
      exchange.stage(grad_q, record);
      exchange.send(params.workspace.grad_q_sums);
    }

    /// Shared memory must outlive the last additions to dQ.
    FOVEAL_DEVICE void retire() const {
      ptx::wait_stores();
      if constexpr (Config::kFusedPasses) {
        if (ptx::elect_one()) barriers.retired.arrive();
      }
    }
  };

  /// For heads whose dK and dV do not fit in one warpgroup's registers. Both warpgroups have the same 64
  /// keys. The first computes S^T and dV, and the second, given that S^T, computes dK.
  struct Paired {
    struct Half : Base {
      ScoreExchange<Config::kTileQueries> partner;

      FOVEAL_DEVICE Half(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
          : Base(params, tiles, barriers, coords.in_group()), partner(tiles, barriers.exchange) {}
    };

    Half values;
    Half keys;
    bool computes_values;

    FOVEAL_DEVICE Paired(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : values(params, tiles, barriers, coords),
          keys(params, tiles, barriers, coords),
          computes_values(coords.group() == 0) {}

    FOVEAL_DEVICE void compute(const Work& work) {
      if (computes_values) {
        values.template run_item<false, true>(
            work, [&](Sums& sums) { step_of_values(work, sums); }, [&] { values.k.release(); });
      } else {
        keys.template run_item<true, false>(
            work, [&](Sums& sums) { step_of_keys(work, sums); }, [&] { keys.k.release(); });
      }
    }

    FOVEAL_DEVICE void step_of_values(const Work& work, Sums& sums) {
      Scores scores;
      auto terms = values.start_scores(scores, work);  // S^T = K Q^T
      values.grad_out.wait();
      terms.rules.prepare(terms.step);

      mma_wait(scores);
      values.partner.send(scores);
      values.recompute_p(scores, terms);  // P^T = exp(S^T - LSE)
      values.q.release();
      auto p = Base::dropped(scores, terms);

      mma_accumulate_async(sums.v, p, columns_of(values.grad_out.stage()));  // dV += P^T dO
      mma_wait(sums.v);
      values.grad_out.release();
    }

    FOVEAL_DEVICE void step_of_keys(const Work& work, Sums& sums) {
      Scores scores;
      Scores grad_p;
      keys.q.wait();
      typename Base::StepTerms terms(keys, work);
      keys.partner.receive(scores);
      keys.start_grad_p(grad_p);  // dP^T = V dO^T
      terms.rules.prepare(terms.step);

      keys.recompute_p(scores, terms);  // P^T = exp(S^T - LSE)
      keys.wait_grad_p(grad_p, scores);
      keys.grad_out.release();
      auto grad_s = keys.grad_scores(grad_p, scores, terms);  // dS^T = P^T * (dP^T - delta)

      mma_accumulate_async(sums.k, grad_s, columns_of(keys.q.stage()));  // dK += dS^T Q
      keys.store_for_grad_q(grad_s, terms);
      mma_wait(sums.k);
      keys.q.release();
    }

    FOVEAL_DEVICE void retire() const {}
  };

  using Consumer = Either<Config::kPaired, Paired, Either<Config::kGradQ, WithGradQ, KeysOnly>>;

  FOVEAL_DEVICE static void run_spare_warp(const Params& params, const Barriers& barriers) {
    if constexpr (Config::kFusedPasses) FusedPasses<Config>(params).run(barriers.retired);
  }

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, BackwardDkDv>(params); }
};

}  // namespace foveal::sm90
