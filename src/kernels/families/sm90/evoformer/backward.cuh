// Evoformer's backward on Hopper, for heads of up to 32. Its two kernels mirror each other. One owns queries
// and streams keys, and the other owns keys and streams queries, so that its scores are transposed:
//
//   S = Q K^T + (key bias - LSE) / scale      P  = exp2(S * scale * log2(e) + pair bias * log2(e))
//   D = dO V^T - delta                        dS = P * D
//
//   owning queries:  dQ += dS K                       dPair += dS
//   owning keys:     dK += dS^T Q     dV += P^T dO    dKeyBias += rowsum(dS^T)
//
// As in the forward, a score costs more than its products, so the tensor cores add all that belongs to a row
// or a column. That order of additions would show in a query whose scores are huge, as when all its keys are
// masked. Such a query is "careful": it gets plain Q K^T, and adds the rest in the forward's order.
//
// One kernel for all would spare the second S and D, but it would add to dQ in global memory as well as to
// dPair, and L2 is the limit for those. A step takes a group's sequences in turn. They share the pair bias,
// and their dS are summed in registers before they are added to dPair.
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/families/sm90/evoformer/backward_pipeline.cuh"
#include "kernels/families/sm90/evoformer/products.cuh"
#include "kernels/scores/packed_biases.cuh"

namespace foveal::sm90 {

template <class Config>
concept EvoformerBackwardConfig = requires {
  typename Config::Element;     // The dtype of Q, K and V.
  typename Config::PairBias;    // The pair bias's dtype.
  bool{Config::kKeyBiasFirst};  // The order in which the two biases are added.
  bool{Config::kOwnsKeys};      // A block owns keys and streams queries. Otherwise the reverse.
  bool{Config::kBiasGradient};  // It adds up the gradient of its bias: the pair's with dQ, the key's with dK.
  int{Config::kSequences};      // The sequences in a group.
};

template <EvoformerBackwardConfig Config>
class EvoformerBackward {
 public:
  using Params = EvoformerBackwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(sizeof(Memory) <= kSharedBytes);
    extern __shared__ __align__(1024) unsigned char bytes[];
    auto& memory = *reinterpret_cast<Memory*>(bytes);
    if (ptx::thread_index() == 0) memory.init();
    __syncthreads();
    // The dK/dV kernel needs nothing from the dQ kernel, so it starts on each SM as that comes free. It waits
    // only at its end, so that whatever follows it follows both.
    if constexpr (!kOwnsKeys) ptx::await_previous_kernel();
    ptx::release_next_kernel();
    take_roles<240>([&] { typename Pipeline::Producer(params, memory).run(), ptx::await_previous_kernel(); },
                    [&](int warpgroup) { Pipeline::store_results(params, memory, warpgroup); },
                    [&](WarpCoords coords) { Consumer(params, memory, coords).run(); });
  }

 private:
  using Pipeline = EvoformerBackwardPipeline<Config>;
  using Memory = typename Pipeline::Memory;
  using Role = typename Pipeline::Role;
  using Stage = typename Pipeline::Stage;
  using Streamed = typename Pipeline::Streamed;
  using ResultTiles = typename Pipeline::Results::Tiles;
  using Item = typename Pipeline::Item;
  using Element = typename Config::Element;

  static constexpr bool kOwnsKeys = Config::kOwnsKeys;
  static constexpr int kSequences = Config::kSequences;
  static constexpr int kColumns = evoformer::kStepColumns;
  static constexpr int kGradients = Pipeline::kGradients;

  using Scores = Accumulator<kColumns>;
  /// dS and P, which wait for their products with the streamed tiles.
  using Factors = Vector<Operand<Element, kColumns>, kGradients>;

  /// A warp's rows of one sequence.
  struct Sums {
    Accumulator<Params::kChannels> gradients[kGradients] = {};
    /// Over this thread's columns only.
    float key_bias[2] = {};
  };

  /// What goes with the queries and the keys of 64 x 64 scores.
  struct Tile {
    const QueryValues& queries;
    const KeyValues& keys;

    FOVEAL_DEVICE Tile(const QueryValues& queries, const KeyValues& keys) : queries(queries), keys(keys) {}
    FOVEAL_DEVICE Tile(const KeyValues& keys, const QueryValues& queries) : queries(queries), keys(keys) {}
  };

  struct Consumer : Role {
    using Role::params, Role::memory, Role::stages;

    WarpCoords coords;
    typename Pipeline::Results results{memory.results[coords.group()],
                                       memory.result_barriers[coords.group()]};

    FOVEAL_DEVICE Consumer(const Params& params, Memory& memory, WarpCoords coords)
        : Role(params, memory), coords(coords) {}

    FOVEAL_DEVICE void run() {
      for (;; this->all_owned.pass()) {
        stages.wait();
        const ItemNote note = memory.notes[stages.index()].in_warp();
        if (note.steps == 0) return results.close();
        const Item item(params, note.number);
        if (item.first_row + coords.group_row() <
            Pipeline::span(item.sequence(params, 0), kOwnsKeys).length) {
          Sums sums[kSequences];
          differentiate(item, note, sums);
          store(item, note.number, sums);
        } else {
          for (int i = 0; i < kSequences; ++i) this->owned(i).skip();
          for (u64 left = note.steps; left != 0; left &= left - 1) stages.skip();
        }
      }
    }

   private:
    /// A tile's last products begin with the next tile. ptxas serialises products that are conditional, so
    /// the first tile has such products too, with factors of zeros.
    FOVEAL_DEVICE void differentiate(const Item& item, const ItemNote& note, Sums (&sums)[kSequences]) {
      // A wait inside a step costs time, but a buffer that has just been freed is still filling.
      constexpr bool kWaitsLate = Pipeline::kOwnedStages == 1;
      FOVEAL_UNROLL
      for (int i = 0; i < kSequences && !kWaitsLate; ++i) this->owned(i).wait();
      auto behind = stages;
      const Streamed* earlier = &stages.stage().sequences[kSequences - 1];
      Factors factors{};
      FOVEAL_NO_UNROLL
      for (u64 left = note.steps; left != 0; left &= left - 1, stages.pass()) {
        const Stage& stage = stages.wait();
        const bool is_first = left == note.steps;
        const bool is_last = (left & (left - 1)) == 0;
        Scores pair_bias = read_pair_bias(stage);
        Scores grad_pairs;
        FOVEAL_UNROLL
        for (int i = 0; i < kSequences; ++i) {
          auto ring = this->owned(i);
          if (kWaitsLate && is_first) ring.wait();
          const auto& owned = ring.stage();
          const Streamed& streamed = stage.sequences[i];
          const Tile tile(owned.values[coords.group()], stage.values[i]);
          const bool careful = tile.queries.terms.any_huge();

          Scores scores;
          Scores gradient;
          start_gradients(sums[(i + kSequences - 1) % kSequences], factors, *earlier);
          start_product(scores, owned.tiles[0], streamed.tiles[0], tile, 0);    // S
          start_product(gradient, owned.tiles[1], streamed.tiles[1], tile, 1);  // D
          mma_wait<1>(scores);
          if (i == 0 && !is_first) behind.release();
          if (careful) {
            make_careful_probabilities(scores, stage, tile);
            // Reading the pair bias again has left its registers free for that.
            ptx::sync_warp(), pair_bias = read_pair_bias(stage);
          } else {
            make_probabilities(scores, pair_bias);
          }
          mma_wait(gradient);
          if (is_last) ring.release();
          // Copies of a sequence fill up the last group, and must not count.
          const float weight = item.has(params, i) ? 1 : 0;
          gradient.for_each([&](float& value, int half, int slot) {
            value *= scores(half, slot);  // dS
            if constexpr (kOwnsKeys) {
              sums[i].key_bias[half] += value;
            } else {
              grad_pairs(half, slot) = i == 0 ? value : ptx::fused(value, weight, grad_pairs(half, slot));
            }
          });
          factors.values[0] = to_operand<Element>(gradient);
          if constexpr (kOwnsKeys) factors.values[1] = to_operand<Element>(scores);
          earlier = &streamed;
        }
        if constexpr (Pipeline::kSumsPairs)
          add_to_pair_sums({note.number, ptx::lowest_bit(left)}, grad_pairs);
      }
      start_gradients(sums[kSequences - 1], factors, *earlier);
      FOVEAL_UNROLL
      for (Sums& each : sums) mma_wait(each.gradients[0], each.gradients[kGradients - 1]);
      behind.release();
    }

    /// Starts S, which is number 0, or D.
    template <class OwnedRows>
    FOVEAL_DEVICE void start_product(Scores& result, const OwnedRows& owned,
                                     const HeadRows<Element>& streamed, const Tile& tile, int number) const {
      const AddendsOperand of_queries(tile.queries.addends[number]);
      const AddendsOperand of_keys(tile.keys.bias_addends);
      multiply_and_add<Element>(result, rows_of(owned, coords.group_row()), rows_of(streamed),
                                kOwnsKeys ? of_keys : of_queries, kOwnsKeys ? of_queries : of_keys);
    }

    /// Times log2(e).
    [[nodiscard]] FOVEAL_DEVICE Scores read_pair_bias(const Stage& stage) const {
      Scores bias = evoformer::read_squares<kColumns>(stage.pairs[coords.warp]);
      bias.scale(kLog2E);
      return bias;
    }

    /// P, in place.
    FOVEAL_DEVICE void make_probabilities(Scores& scores, const Scores& pair_bias) const {
      scores.for_each([&](float& score, int half, int slot) {
        score = ptx::exp2(ptx::fused(score, params.attention.score.scale * kLog2E, pair_bias(half, slot)));
      });
    }

    /// The same where some queries are careful. The others get the same bits as ever.
    FOVEAL_DEVICE void make_careful_probabilities(Scores& scores, const Stage& stage,
                                                  const Tile& tile) const {
      const int row = coords.in_group().row();
      FOVEAL_UNROLL
      for (int first = 0; first < kColumns; first += 16) {
        auto& square = scores.template columns<16>(first);
        const Accumulator<16> pair_bias = evoformer::read_squares<16>(stage.pairs[coords.warp] + first / 16);
        const auto value_of = [&](const float* values, bool of_row, int half, int slot) {
          return of_row
                     ? values[QueryTerms<kColumns>::position(row) + QueryTerms<kColumns>::position(8 * half)]
                     : column_value(values + first, slot);
        };
        Accumulator<16> logits = square;
        evoformer::make_logits<Config>(logits, params.attention, pair_bias, [&](int half, int slot) {
          return value_of(tile.keys.bias.values, kOwnsKeys, half, slot);
        });
        square.for_each([&](float& score, int half, int slot) {
          const float row_max = value_of(tile.queries.terms.row_max, !kOwnsKeys, half, slot);
          const float scaled_lse = value_of(tile.queries.terms.scaled_lse, !kOwnsKeys, half, slot);
          const float usual = ptx::fused(score, params.attention.score.scale * kLog2E,
                                         ptx::rounded_product(pair_bias(half, slot), kLog2E));
          // P is capped at about 1, as in `excess`.
          const float exact = lesser(ptx::fused(logits(half, slot) - row_max, kLog2E, -scaled_lse), 0x1p-10F);
          score = ptx::exp2(row_max != 0 ? exact : usual);
        });
      }
    }

    /// dQ += dS K, or dK += dS^T Q and dV += P^T dO
    FOVEAL_DEVICE static void start_gradients(Sums& sums, Factors& factors, const Streamed& streamed) {
      FOVEAL_UNROLL
      for (int i = 0; i < kGradients; ++i)
        mma_accumulate_async(sums.gradients[i], factors.values[i], columns_of(streamed.tiles[i]));
    }

    /// dPair += dS
    FOVEAL_DEVICE void add_to_pair_sums(ResultNote note, const Scores& gradient) {
      results.fill(note, [&](ResultTiles& tiles) {
        write_in_register_order(tiles[0].address() + coords.in_group().warp * sizeof(tiles[0]), gradient);
      });
    }

    FOVEAL_DEVICE void store(const Item& item, int number, Sums (&sums)[kSequences]) {
      results.fill({number}, [&](ResultTiles& tiles) {
        FOVEAL_UNROLL
        for (int i = 0; i < kSequences; ++i) {
          sums[i].gradients[0].scale(params.attention.score.scale);
          FOVEAL_UNROLL
          for (int j = 0; j < kGradients; ++j)
            tiles[kGradients * i + j].write_rows(coords.in_group().warp_row(),
                                                 to_operand<Element>(sums[i].gradients[j]));
        }
      });
      FOVEAL_UNROLL
      for (int i = 0; i < kSequences && kOwnsKeys && Config::kBiasGradient; ++i) {
        evoformer::store_key_sums(params.key_sums, params.attention, item.to_store(params, i), item.head,
                                  item.first_row + coords.row(), sums[i].key_bias);
      }
    }
  };
};

}  // namespace foveal::sm90
