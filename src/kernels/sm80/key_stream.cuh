// The keys and values that a block which owns queries streams.
#pragma once

#include "kernels/scores/tile_rules.cuh"
#include "kernels/sm80/rows.cuh"

namespace foveal::sm80 {

/// Lives in shared memory.
template <class Config>
class KeyStream {
 public:
  /// Calls use(step, tile of k, tile of v).
  template <class Params, class Use>
  FOVEAL_DEVICE void for_each_step(const Params& params, Control& control, Use use) {
    const rules::Sequence& sequence = control.work.sequence;
    const int head = control.work.head / params.attention.group_size;
    const auto load = [&](Step step, int stage) {
      HeadRows{params.k, sequence, sequence.keys, head}.load<kThreads>(k_[stage], step.first_row);
      HeadRows{params.v, sequence, sequence.keys, head}.load<kThreads>(v_[stage], step.first_row);
    };
    Frame<Config>::stream(control, params.attention, load,
                          [&](Step step, int stage) { use(step, k_[stage], v_[stage]); });
  }

 private:
  static constexpr int kThreads = Frame<Config>::kThreads;

  SharedTile<typename Config::Element, Config::kTileKeys, Config::kHeadSize> k_[Config::kStages];
  SharedTile<typename Config::Element, Config::kTileKeys, Config::kValueSize> v_[Config::kStages];
};

}  // namespace foveal::sm80
