// dQ = dS K inside the dK/dV kernel. Each warpgroup holds dS for half of the keys, so they meet
// in shared memory, and each then multiplies all of it for half of the dQ tile.
//
// A step's product is started during the next step. The warpgroups thus never wait for each other, and settle
// half a step apart, with one's exponentials under the other's products.
#pragma once

#include "kernels/families/sm90/skeleton.cuh"

namespace foveal::sm90 {

template <class Config>
class GradQExchange {
  static constexpr int kQueries = Config::kTileQueries;

  using GradScoresTile = SharedTile<typename Config::Element, Config::kTileKeys, kQueries>;

 public:
  using GradQ = Accumulator<GradQSums::kColumns>;

  static constexpr int kNoRecord = -1;

  struct Tiles {
    GradScoresTile grad_scores[2];
    GradQSums grad_q;
  };

  using Barriers = RingBarriers<2>;

  FOVEAL_DEVICE GradQExchange(Tiles& tiles, Barriers& barriers, WarpCoords coords)
      : written_(tiles.grad_scores, barriers),
        multiplied_(tiles.grad_scores, barriers),
        staged_(ptx::shared_address(&tiles.grad_q.warps[coords.warp])),
        coords_(coords) {}

  FOVEAL_DEVICE void share(const Operand<typename Config::Element, kQueries>& grad_scores) {
    written_.claim().write_rows(coords_.warp_row(), grad_scores);
    ptx::fence_async_proxy();
    written_.publish();
  }

  /// Starts the product for the oldest step that has been shared. If none is due, it multiplies whatever is
  /// there, for the caller to ignore: a product under a condition would make ptxas serialise all of them.
  template <class KTile>
  FOVEAL_DEVICE void start(GradQ& grad_q, const KTile& keys, bool due) {
    if (due) multiplied_.wait();
    mma_async(grad_q, columns_of(multiplied_.stage(), GradQSums::first_row(kQueries, coords_.group())),
              columns_of(keys, GradQSums::first_column(kQueries, coords_.group())));
  }

  /// Writes the finished product to shared memory, for `send` to add to that record's sums.
  FOVEAL_DEVICE void stage(const GradQ& grad_q, int record) {
    multiplied_.release();
    ptx::wait_store_sources();
    ptx::sync_warp();
    write_in_register_order(staged_, grad_q);
    staged_record_ = record;
  }

  /// Each warp hands its own rows to TMA, with no barrier. The fence waits for the writes, which queue behind
  /// the products' reads. So this comes long after `stage`, and under a product.
  FOVEAL_DEVICE void send(GradQSums* sums) {
    if (staged_record_ == kNoRecord) return;
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) {
      ptx::add_floats(&sums[staged_record_].warps[coords_.warp], staged_, sizeof(GradQSums::WarpRows));
      ptx::commit_stores();
    }
    staged_record_ = kNoRecord;
  }

 private:
  Ring<GradScoresTile, 2> written_;
  Ring<GradScoresTile, 2> multiplied_;
  u32 staged_;
  int staged_record_ = kNoRecord;
  WarpCoords coords_;
};

}  // namespace foveal::sm90
