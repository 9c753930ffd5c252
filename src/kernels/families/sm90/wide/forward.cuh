// The forward pass for heads of over 256 channels. A block owns 64 rows, and two warpgroups share O:
//
//   leader     S = Q K^T      P = exp(S - m)      O_upper = exp(m_before - m) * O_upper + P V_upper
//   follower                                      O_lower = exp(m_before - m) * O_lower + P V_lower
//
// The leader hands P over while its own product runs, and starts on the next scores during the follower's.
#pragma once

#include "kernels/families/sm90/wide/config.cuh"
#include "kernels/families/sm90/wide/forward_pipeline.cuh"
#include "kernels/scores/tile_rules.cuh"
#include "kernels/softmax/epilogue.cuh"

namespace foveal::sm90::wide {

template <ForwardConfig Config>
struct Forward : ForwardPipeline<Config> {
  using Pipeline = ForwardPipeline<Config>;
  using Params = ForwardParams;
  using Element = typename Config::Element;
  using Pipeline::kLower;
  using typename Pipeline::Tiles, typename Pipeline::Barriers, typename Pipeline::Role;

  static constexpr int kConsumers = 2;
  /// Widening takes registers, and the follower has some to spare.
  static constexpr int kSparedRegisters = Config::kNarrowChannels > 0 ? 32 : 0;

  /// What both warpgroups do with their own channels of O.
  template <int kFirstChannel, int kChannels>
  struct Half : Role {
    using Role::params, Role::barriers;
    using Out = Accumulator<kChannels>;
    using Softmax = OnlineSoftmax<Element, Config::kLargestScore>;

    WarpCoords coords;

    FOVEAL_DEVICE Half(const Params& params, Tiles& tiles, Barriers& barriers, WarpCoords coords)
        : Role(params, tiles, barriers), coords(coords) {}

    /// step(softmax, out, steps left) adds a tile to O, and end(softmax) follows the last.
    template <class TakeStep, class End>
    FOVEAL_DEVICE void run_item(const Work& work, TakeStep step, End end) {
      Softmax softmax(logit_unit<Config>(params.attention, work.sequence, work.head));
      Out out{};
      Carry<kChannels> carry;
      LocalPieces<1> carried_sums;
      FOVEAL_NO_UNROLL
      for (int left = work.steps - 1; left >= 0; --left) {
        step(softmax, out, left);
        softmax.carry_over(carry, carried_sums, out,
                           Progress<Config::kTileKeys, Softmax::kChunkKeys>{work.steps, left});
      }
      end(softmax);
      finish_rows<Config, kFirstChannel, (kFirstChannel > 0)>(
          params, work, work.first_row + coords.row(), softmax, out, [&](const auto& rows) {
            using Result = typename Config::Result;
            rows.template store<Result>(params.results.out.template from_channel<Result>(kFirstChannel), out);
          });  // O /= l
    }

    /// Tiles come last to first, so only the last step can begin with keys that are not in use.
    template <class Tile>
    FOVEAL_DEVICE static void clear_unused(Tile& values, const Work& work, int first_key, int left) {
      if (Config::kGathers || left > 0) return;
      // The leader's other warps may still be reading these rows as keys.
      if constexpr (!Pipeline::kHasV && kFirstChannel > 0) ptx::sync_threads(1, ptx::kWarpgroupSize);
      clear_unused_keys(work, first_key, values);
    }

    [[nodiscard]] FOVEAL_DEVICE Vector<float, 4>& of_quad() const {
      return barriers.of_quads[coords.warp * 8 + row_in_warp()];
    }

    /// Each lane writes one of its quad's four. After a branch by lane here, ptxas would work out every
    /// wgmma's descriptors in all lanes.
    FOVEAL_DEVICE void share(const Vector<float, 4>& four) const {
      const auto [a, b, c, d] = four.values;
      const int lane = lane_in_quad();
      of_quad().values[lane] = lane < 2 ? (lane == 0 ? a : b) : (lane == 2 ? c : d);
    }

    FOVEAL_DEVICE void retire() const {}
  };

  struct Consumer : Half<kLower, Config::kValueSize - kLower> {
    using Base = Half<kLower, Config::kValueSize - kLower>;
    using Base::Base, Base::params, Base::barriers, Base::coords, Base::q, Base::p, Base::k, Base::v;

    FOVEAL_DEVICE void compute(const Work& work) {
      TileRules<Config, false> rules(params.attention, work.sequence, work.head,
                                     work.first_row + coords.row());
      if (work.steps > 0) take<true>(q);
      const auto step = [&](auto& softmax, auto& out, int left) {
        Accumulator<Config::kTileKeys> scores;
        start_scores(scores);  // S = Q K^T
        if constexpr (Config::kNamesKeys) {
          rules.show_only(barriers.named[k.upper.index()].slots());
        } else {
          rules.prepare(barriers.steps[k.upper.index()]);
        }
        auto& handed_over = p.claim();
        mma_wait(scores);
        if constexpr (Pipeline::kHasV) k.upper.release();
        Pipeline::kHasV ? k.lower.release() : k.lower.pass();
        if (left == 0) q.release();

        rules.make_logits(scores);
        softmax.step(scores);  // P = exp(S - m)
        rules.drop(scores);
        auto weights = to_operand<Element>(scores);
        handed_over.write_rows(coords.warp_row(), weights);
        this->share({{softmax.row_max(0), softmax.row_max(1), ptx::as_float(rules.first_column())}});
        softmax.rescale(out);  // O *= exp(m_before - m)
        auto& values = Pipeline::kHasV ? take<Config::kGathers>(v().upper) : v().upper.stage();
        Base::clear_unused(values, work, rules.first_column(), left);
        add_weighted_async<Config>(out, weights, values);  // O += P V
        ptx::fence_async_proxy();
        p.publish();
        mma_wait(out);
        v().upper.release();
      };
      this->run_item(work, step, [&](const auto& softmax) {
        const Vector<float, 4> sums = softmax.shared_sums();
        p.claim();
        this->share(sums);
        p.publish();
      });
    }

   private:
    FOVEAL_DEVICE void start_scores(Accumulator<Config::kTileKeys>& scores) {
      constexpr int kSplit = Pipeline::K::kLower;
      const auto& queries = q.stage();
      mma_async(scores, rows_of(queries.template columns<Config::kHeadSize - kSplit>(kSplit)),
                rows_of(take<Config::kGathers>(k.upper)));
      mma_continue_async(scores, rows_of(queries.template columns<kSplit>(0)),
                         rows_of(take<Config::kGathers>(k.lower)));
    }
  };

  struct Follower : Half<0, kLower> {
    using Base = Half<0, kLower>;
    using Base::Base, Base::p, Base::v;

    FOVEAL_DEVICE void compute(const Work& work) {
      const auto step = [&](auto& softmax, auto& out, int left) {
        auto& values = take<Config::kGathers>(v().lower);
        const auto& weights = p.wait();
        const Vector<float, 4> shared = this->of_quad();
        softmax.follow({shared.values[0], shared.values[1]});
        softmax.rescale(out);  // O *= exp(m_before - m)
        Base::clear_unused(values, work, static_cast<int>(ptx::as_bits(shared.values[2])), left);
        add_weighted_async<Config>(out, rows_of(weights), values);  // O += P V
        mma_wait(out);
        v().lower.release(), p.release();
      };
      this->run_item(work, step, [&](auto& softmax) {
        p.wait();
        softmax.adopt_sums(this->of_quad());
        p.release();
      });
    }
  };

  FOVEAL_DEVICE static void run(const Params& params) { run_persistent<Config, Forward>(params); }
};

}  // namespace foveal::sm90::wide
