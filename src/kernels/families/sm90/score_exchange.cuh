// Hands a tile of dot products from one warpgroup to another that has the same rows, warp for warp.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

template <int kColumns>
class ScoreExchange {
  using Scores = Accumulator<kColumns>;
  using Piece = Vector<float, 4>;

  static constexpr int kPieces = kColumns / 8;

  struct Stage {
    Piece pieces[kPieces][ptx::kWarpgroupSize];
  };

 public:
  struct Tiles {
    Stage scores[2];
  };

  using Barriers = RingBarriers<2>;

  FOVEAL_DEVICE ScoreExchange(Tiles& tiles, Barriers& barriers) : ring_(tiles.scores, barriers) {}

  FOVEAL_DEVICE void send(const Scores& scores) {
    Stage& stage = ring_.claim();
    FOVEAL_UNROLL
    for (int i = 0; i < kPieces; ++i)
      ptx::store_floats(ptx::shared_address(&stage.pieces[i][thread()]), &scores.values[i64{4} * i]);
    ring_.publish();
  }

  FOVEAL_DEVICE void receive(Scores& scores) {
    const Stage& stage = ring_.wait();
    FOVEAL_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const Piece piece = stage.pieces[i][thread()];
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) scores.values[4 * i + j] = piece.values[j];
    }
    ring_.release();
  }

 private:
  FOVEAL_DEVICE static int thread() { return ptx::thread_index() % ptx::kWarpgroupSize; }

  Ring<Stage, 2> ring_;
};

}  // namespace foveal::sm90
