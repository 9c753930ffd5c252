// The skeleton that every Hopper attention kernel runs in. It is persistent and warp-specialised: one block
// for each SM takes one item of work after another, and its warps have three roles.
//
//   scheduler   one warp      claims the next item and works out where it lies
//   producers   some warps    walk the mask and keep the rings of tiles filled, even across items
//   consumers   warpgroups    do the arithmetic, 64 rows each
//
// The first two roles share a warpgroup, whose spare warps the dK/dV kernel uses (fused_passes.cuh). One more
// warpgroup helps where the producers have too much to do: it gathers rows, or it converts fp8 (widener.cuh
// and transposer.cuh).
//
// Each role waits for the previous kernel as late as it can, since getting to the first load takes
// microseconds.
#pragma once

#include "kernels/families/sm90/mma.cuh"
#include "kernels/families/sm90/params.h"
#include "kernels/families/sm90/pipeline.cuh"
#include "kernels/schedule/list_walk.cuh"
#include "kernels/schedule/tile_walk.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal::sm90 {

/// Passes items from the scheduler to the other two roles.
struct WorkQueue {
  static constexpr int kSlots = 4;

  Work slots[kSlots];
  RingBarriers<kSlots> barriers;
  /// The producer's signal that it is nearly through its item. Claiming earlier would unbalance the blocks,
  /// and later would leave the rings empty for a round trip to global memory.
  ptx::Mbarrier next_wanted;
};

/// Fills a ring's next stage with a step's tile, and tells the consumers which step it is.
template <class Tile, int kStages>
FOVEAL_DEVICE void load_step(Ring<Tile, kStages>& ring, Step* steps, Step step, const TileSource& source,
                             TileOrigin origin) {
  Tile& tile = ring.claim();
  ring.publish_copies(sizeof(Tile), steps, step, [&](ptx::Mbarrier& barrier) {
    copy_tile(tile, source, origin, step.first_row, barrier);
  });
}

template <class Config>
FOVEAL_DEVICE void run_scheduler(WorkQueue& queue, const Schedule& schedule, const Attention& attention) {
  Ring ring(queue.slots, queue.barriers);
  u32 parity = 0;
  if constexpr (!Config::kRegular) ptx::await_previous_kernel();
  for (int item = ptx::block_index();;) {
    FOVEAL_NO_UNROLL
    for (int group_step = 0; group_step < group_steps_of<Config>(schedule); ++group_step) {
      Work& slot = ring.claim();
      if (ptx::elect_one()) slot = find_work<Config>(schedule, attention, item, group_step);
      ptx::sync_warp();
      const int first_row = slot.first_row;
      ptx::sync_warp();
      if (first_row == Work::kSkip) continue;
      if (Config::kNamesKeys && first_row != Work::kNoneLeft) {
        const int steps = ListWalk<Config>(attention, slot).count_steps();
        if (ptx::elect_one()) slot.steps = steps;
      }
      ring.publish();
      if (first_row == Work::kNoneLeft) return;
      queue.next_wanted.wait(parity);
      parity ^= 1;
    }
    if (ptx::lane() == 0) item = next_item(schedule, item);
    item = ptx::value_of_lane(item, 0);
  }
}

/// Calls visit(work) for each item.
template <class Visit>
FOVEAL_DEVICE void for_each_item(WorkQueue& queue, Visit visit) {
  for (Ring ring(queue.slots, queue.barriers); ring.wait().exists(); ring.release()) visit(ring.stage());
}

template <class Config>
using Walk = Either<Config::kNamesKeys, ListWalk<Config>, TileWalk<Config>>;

/// Which of the Config::kProducerWarps this is.
template <class Config>
FOVEAL_DEVICE int producer_share() {
  if constexpr (Config::kProducerWarps == 1) return 0;
  return Config::kProducerWarps == 2 ? ptx::warp_index() / 2 : ptx::warp_index() % kWarpsInGroup;
}

template <class Config, class Producer>
FOVEAL_DEVICE void run_producer(WorkQueue& queue, const Attention& attention, Producer producer) {
  constexpr int kStepsAhead = 2;
  const auto ask_for_next = [&, is_first = producer_share<Config>() == 0] {
    if (is_first && ptx::elect_one()) queue.next_wanted.arrive();
  };
  for_each_item(queue, [&](const Work& work) {
    if constexpr (requires { producer.load(work); }) {
      ptx::await_previous_kernel();
      producer.load(work);
      ask_for_next();
    } else {
      if (work.steps == 0) return ask_for_next();
      Walk<Config>(attention, work).for_each([&](Step step, int index) {
        if (index == greater(work.steps - kStepsAhead, 0)) ask_for_next();
        if (index == 0) ptx::await_previous_kernel();
        producer.load(work, step, index);
      });
    }
  });
}

template <class Kernel>
constexpr int spared_registers() {
  if constexpr (requires { Kernel::kSparedRegisters; }) return Kernel::kSparedRegisters;
  return 0;
}

template <class Kernel>
constexpr int finder_warps() {
  if constexpr (requires { Kernel::kFinderWarps; }) return Kernel::kFinderWarps;
  return 0;
}

/// Kernel supplies its shared memory (Tiles and Barriers), a Producer that is called for each step of an
/// item or finds the steps itself, and a Consumer that is called for each item. It may have an OwnedProducer
/// too, which gets a warp of its own and is called for each item. So is a Finder, which gets the two warps
/// that are idle when the helpers load. If it has a Follower, that takes the second warpgroup in place of the
/// Consumer, and leaves kSparedRegisters to the helpers.
template <class Config, class Kernel>
FOVEAL_DEVICE void run_persistent(const typename Kernel::Params& params) {
  struct Block {
    typename Kernel::Tiles tiles;
    typename Kernel::Barriers barriers;
    WorkQueue queue;
  };
  static_assert(sizeof(Block) <= kSharedBytes);
  extern __shared__ __align__(1024) unsigned char memory[];
  Block& block = *reinterpret_cast<Block*>(memory);

  constexpr int kConsumerWarps = Kernel::kConsumers * kWarpsInGroup;
  constexpr int kOwnedProducers = requires { typename Kernel::OwnedProducer; } ? 1 : 0;
  constexpr bool kHelpersLoad = Config::kProducerWarps == kWarpsInGroup;
  constexpr bool kHelpersConvert = Config::kQuantised && !kHelpersLoad;
  constexpr bool kHasFollower = requires { typename Kernel::Follower; };
  constexpr int kHelpers = kHelpersConvert || kHelpersLoad ? 1 : 0;
  if (ptx::thread_index() == 0) {
    block.barriers.init(kConsumerWarps);
    block.queue.barriers.init(kConsumerWarps + Config::kProducerWarps + kOwnedProducers +
                                  finder_warps<Kernel>() + (kHelpersConvert ? kWarpsInGroup : 0),
                              ptx::kWarpSize);
    block.queue.next_wanted.init(1);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::release_next_kernel();

  // Warpgroups start with equal shares of 512 registers a thread. All but the consumers give most of theirs
  // away.
  constexpr int kProducerRegisters = Kernel::kConsumers > 2 || Fp8<typename Config::Element> ? 32 : 40;
  constexpr int kShare = 512 / (Kernel::kConsumers + 1 + kHelpers) / 8 * 8;
  constexpr int kConsumerRegisters =
      kShare + (1 + kHelpers) * (kShare - kProducerRegisters) / Kernel::kConsumers / 8 * 8;
  const int warp = ptx::warp_index();
  const auto produce = [&] {
    run_producer<Config>(block.queue, params.attention,
                         typename Kernel::Producer(params, block.tiles, block.barriers));
  };
  const auto consume = [&]<class Consumer, int kRegisters>(int first_warp) {
    ptx::await_previous_kernel();
    ptx::grow_registers<kRegisters>();
    Consumer consumer(params, block.tiles, block.barriers, WarpCoords{warp - first_warp});
    for_each_item(block.queue, [&](const Work& work) { consumer.compute(work); });
    consumer.retire();
  };
  if (warp < kWarpsInGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    if (!kHelpersLoad && (warp == 0 || (Config::kProducerWarps == 2 && warp == 2))) {
      produce();
    } else if (warp == 1) {
      run_scheduler<Config>(block.queue, params.schedule, params.attention);
    } else if constexpr (requires { &Kernel::run_spare_warp; }) {
      ptx::await_previous_kernel();
      Kernel::run_spare_warp(params, block.barriers);
    } else if constexpr (kOwnedProducers > 0) {
      typename Kernel::OwnedProducer producer(params, block.tiles, block.barriers);
      ptx::await_previous_kernel();
      if (warp == 3) for_each_item(block.queue, [&](const Work& work) { producer.load(work); });
      if constexpr (finder_warps<Kernel>() > 0) {
        static_assert(kHelpersLoad && finder_warps<Kernel>() == 2);
        typename Kernel::Finder finder(params, block.tiles, block.barriers);
        if (warp != 3) for_each_item(block.queue, [&](const Work& work) { finder.find(work, warp / 2); });
      }
    }
  } else if (kHelpers > 0 && warp >= kWarpsInGroup + kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters + spared_registers<Kernel>()>();
    if constexpr (kHelpersConvert) {
      auto converter = Kernel::make_converter(params, block.tiles, block.barriers);
      for_each_item(block.queue, [&](const Work& work) { converter.load(work); });
    } else {
      produce();
    }
  } else if constexpr (kHasFollower) {
    constexpr int kFollowerRegisters = kConsumerRegisters - spared_registers<Kernel>();
    if (warp < 2 * kWarpsInGroup) {
      consume.template operator()<typename Kernel::Consumer, kConsumerRegisters>(kWarpsInGroup);
    } else {
      consume.template operator()<typename Kernel::Follower, kFollowerRegisters>(2 * kWarpsInGroup);
    }
  } else {
    consume.template operator()<typename Kernel::Consumer, kConsumerRegisters>(kWarpsInGroup);
  }
}

}  // namespace foveal::sm90
