// What Hopper's Evoformer kernels share: their items, and the roles of their warps. The kernels are
// persistent. One warp loads, two warpgroups take 64 rows each in all of an item's sequences, and two warps
// store.
#pragma once

#include "kernels/families/sm90/evoformer/params.h"
#include "kernels/families/sm90/mma.cuh"
#include "kernels/families/sm90/pipeline.cuh"
#include "kernels/schedule/search.cuh"

namespace foveal::sm90 {

/// The rows of one step or one warpgroup.
template <class Element, int kRows = evoformer::kStepColumns>
using HeadRows = SharedTile<Element, kRows, EvoformerParams::kChannels, 64>;

inline constexpr int kEvoformerWarps = EvoformerParams::kTileRows / kWarpRows;

/// What the producer tells the consumers of an item.
struct alignas(16) ItemNote {
  /// A bit for each step to take, from the lowest up. With none, there are no more items.
  u64 steps = 0;
  int number = 0;
  /// For the forward: the KeySummary's, if both sequences have the same.
  float common_mask = 0;

  /// The same, in a form that the compiler knows to be equal in all lanes.
  [[nodiscard]] FOVEAL_DEVICE ItemNote in_warp() const {
    return {static_cast<u64>(ptx::value_of_lane(static_cast<i64>(steps), 0)), ptx::value_of_lane(number, 0),
            ptx::as_float(ptx::value_of_lane(static_cast<int>(ptx::as_bits(common_mask)), 0))};
  }
};

template <int kSequences>
struct EvoformerItem {
  int first_row;
  int head;
  int group;
  int outer;

  FOVEAL_DEVICE EvoformerItem(const EvoformerParams& params, int number) {
    Unravel<int> unravel{number};
    first_row = EvoformerParams::kTileRows * unravel(params.tiles);
    head = unravel(params.heads);
    group = unravel(params.groups);
    outer = unravel.rest;
  }

  [[nodiscard]] FOVEAL_DEVICE bool has(const EvoformerParams& params, int index) const {
    return kSequences * group + index < params.attention.sequences.inner_size;
  }

  /// The last group fills up with copies of its first sequence.
  [[nodiscard]] FOVEAL_DEVICE rules::Sequence sequence(const EvoformerParams& params, int index) const {
    const rules::Sequences& all = params.attention.sequences;
    const int inner = kSequences * group + (has(params, index) ? index : 0);
    return {.batch = outer * all.inner_size + inner,
            .outer = outer,
            .inner = inner,
            .queries = {0, all.queries.rows},
            .keys = {0, all.keys.rows}};
  }

  /// The same, but a copy has no rows, so that nothing of it is stored.
  [[nodiscard]] FOVEAL_DEVICE rules::Sequence to_store(const EvoformerParams& params, int index) const {
    rules::Sequence stored = sequence(params, index);
    if (!has(params, index)) stored.queries = stored.keys = {};
    return stored;
  }

  [[nodiscard]] FOVEAL_DEVICE const evoformer::KeySummary& summary(const EvoformerParams& params,
                                                                   int index) const {
    return params.tables.summaries[sequence(params, index).batch * params.heads + head];
  }

  /// The steps of keys that are live in any of the sequences.
  [[nodiscard]] FOVEAL_DEVICE u64 live_steps(const EvoformerParams& params) const {
    // The dK/dV kernel has not waited for the kernel that wrote this, so it must read past L1.
    const u64 own = static_cast<const volatile u64&>(summary(params, ptx::lane() % kSequences).live_steps);
    return u64{ptx::or_in_warp(own >> 32)} << 32 | ptx::or_in_warp(own);
  }

  /// A warp calls visit(item, number) for each item of its block.
  template <class Visit>
  FOVEAL_DEVICE static void for_each(const EvoformerParams& params, Visit visit) {
    for (int number = ptx::block_index(); number < params.items;) {
      int next = number;
      if (params.claimed != nullptr && ptx::lane() == 0) next = atomicAdd(params.claimed, 1);
      visit(EvoformerItem(params, number), number);
      number = ptx::block_count() + ptx::value_of_lane(next, 0);
    }
  }
};

/// Once the block's shared memory is set up, runs produce() in one warp, store_results(warpgroup) in two, and
/// consume(coords) in eight.
template <int kConsumerRegisters, class Produce, class StoreResults, class Consume>
FOVEAL_DEVICE void take_roles(Produce produce, StoreResults store_results, Consume consume) {
  if (const int warp = ptx::warp_index(); warp < kWarpsInGroup) {
    // Each of the three warpgroups starts with 168.
    ptx::shrink_registers<3 * 168 - 2 * kConsumerRegisters>();
    if (warp == 0) {
      produce();
    } else if (warp <= 2) {
      store_results(warp - 1);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(WarpCoords{warp - kWarpsInGroup});
  }
}

}  // namespace foveal::sm90
