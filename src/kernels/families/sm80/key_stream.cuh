// The keys and values that the forward and the dQ kernel stream.
#pragma once

#include "kernels/families/sm80/rows.cuh"
#include "kernels/scores/tile_rules.cuh"

namespace foveal::sm80 {

/// Lives in shared memory.
template <class Config>
class KeyStream {
 public:
  /// Calls use(step, tile of k, tile of v, steps left).
  template <class Params, class Use>
  FOVEAL_DEVICE void for_each_step(const Params& params, Control& control, Use use) {
    const int head = control.work.head / params.attention.group_size;
    const auto load = [&](Step step, int stage) {
      HeadRows::of_keys(params.k, control.work, head).template load<kThreads>(k_[stage], step.first_row);
      HeadRows::of_keys(params.v, control.work, head).template load<kThreads>(v_[stage], step.first_row);
    };
    Skeleton<Config>::stream(control, params.attention, load,
                             [&](Step step, int stage, int left) { use(step, k_[stage], v_[stage], left); });
  }

 private:
  static constexpr int kThreads = Skeleton<Config>::kThreads;

  SharedTile<typename Config::Element, Config::kTileKeys, Config::kHeadSize> k_[Config::kStages];
  SharedTile<typename Config::Element, Config::kTileKeys, Config::kValueSize> v_[Config::kStages];
};

}  // namespace foveal::sm80
