// The forward pass. A block owns a tile of queries and streams the keys and values that they see.
#pragma once

#include "kernels/families/sm80/config.cuh"
#include "kernels/families/sm80/key_stream.cuh"
#include "kernels/softmax/epilogue.cuh"
#include "kernels/tiles/products.cuh"

namespace foveal::sm80 {

template <ForwardConfig Config>
class Forward {
 public:
  using Params = ForwardParams;

  FOVEAL_DEVICE static void run(const Params& params) {
    Skeleton<Config>::template for_each_item<Memory>(params, [&](Memory& memory, const Work& work) {
      Forward item(params, work);
      if (work.steps > 0) item.attend(memory);
      item.epilogue();
    });
  }

 private:
  using Multiply = Products<Config>;
  using Softmax = OnlineSoftmax<typename Config::Element, Config::kLargestScore>;

  static constexpr int kStrips = Config::kStrips;

  struct Memory : OwnedTile<Config, 0, Config::kHeadSize> {
    KeyStream<Config, Config::kGathers, Config::kTokenScales> keys;
    Control control;
  };

  FOVEAL_DEVICE Forward(const Params& params, const Work& work) : params_(params), work_(work) {
    FOVEAL_UNROLL
    for (Softmax& softmax : softmax_)
      softmax = Softmax(logit_unit<Config>(params.attention, work.sequence, work.head));
  }

  FOVEAL_DEVICE void attend(Memory& memory) {
    const OwnedRows<Config, 0, Config::kHeadSize> q(memory, params_.q, work_, params_.attention.packed_heads);
    Carry<Config::kValueSize> carries[kStrips];
    LocalPieces<1> carried_sums[kStrips];
    ChunkRoom<Config::kValueSize> earlier_chunks[kStrips];
    memory.keys.for_each_step(
        params_, memory.control, [&](Step step, const auto& k, const auto& v, int left) {
          Accumulator<Config::kTileKeys> scores[kStrips] = {};
          Multiply::mma_abt(scores, q, k);  // S = Q K^T

          const auto rules = Skeleton<Config>::for_each_strip([&](int strip) {
            TileRules<Config, false> own(params_.attention, work_.sequence, work_.head, row(strip));
            own.prepare(step);
            memory.keys.scale_by_key(scores[strip], k);
            own.make_logits(scores[strip]);
            return own;
          });
          Softmax::step_and_rescale(softmax_, scores, out_);  // P = exp(S - m), O *= exp(m_before - m)

          typename Multiply::template OperandA<Config::kTileKeys> p[kStrips];
          FOVEAL_UNROLL
          for (int strip = 0; strip < kStrips; ++strip) {
            rules.strips[strip].drop(scores[strip]);
            p[strip] = Multiply::operand_a(scores[strip]);
          }
          Multiply::mma_ab(out_, p, v, 0);  // O += P V
          const Progress<Config::kTileKeys, Softmax::kChunkKeys> progress{work_.steps, left};
          FOVEAL_UNROLL
          for (int i = 0; i < kStrips; ++i) {
            if constexpr (!Config::kChunks) {
              softmax_[i].carry_over(carries[i], carried_sums[i], out_[i], progress);
            } else if (left == 0 ||
                       Chunks(Config::kTileKeys).ends_with(step.first_row / Config::kTileKeys - 1)) {
              chunks_[i].close(softmax_[i]);
              left == 0 ? chunks_[i].merge(earlier_chunks[i], out_[i])
                        : chunks_[i].put_away(earlier_chunks[i], out_[i]);
            }
          }
        });
  }

  FOVEAL_DEVICE void epilogue() {
    FOVEAL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      finish_rows<Config>(params_, work_, row(strip), final_sums<Config>(softmax_[strip], chunks_[strip]),
                          out_[strip], [&](const auto& rows) {
                            rows.template store<typename Config::Result>(params_.results.out, out_[strip]);
                          });  // O /= l
    }
  }

  [[nodiscard]] FOVEAL_DEVICE int row(int strip) const {
    return first_row_ + strip * kWarpRows + row_in_warp();
  }

  const Params& params_;
  const Work& work_;
  int first_row_ = work_.first_row + Skeleton<Config>::warp_row();
  Softmax softmax_[kStrips];
  ChunkSums chunks_[kStrips];
  Accumulator<Config::kValueSize> out_[kStrips] = {};
};

}  // namespace foveal::sm80
