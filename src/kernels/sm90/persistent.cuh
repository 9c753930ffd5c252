// The frame that every Hopper attention kernel runs in: one block for each multiprocessor, which takes one item
// of work after another. Its warps have three roles:
//
//   scheduler   one thread    claims the next item and works out where it lies
//   loader      one thread    keeps the rings of tiles filled, running ahead into the next item
//   consumers   warpgroups    do the arithmetic, 64 rows each
#pragma once

#include "kernels/schedule.h"
#include "kernels/sm90/params.h"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/product.cuh"

namespace foveal::sm90 {

inline constexpr int kWarpsInGroup = ptx::kWarpgroupSize / ptx::kWarpSize;

/// Passes items from the scheduler to the other two roles.
struct WorkQueue {
  static constexpr int kSlots = 4;

  Work slots[kSlots];
  RingBarriers<kSlots> barriers;
  /// The loader's signal that it is nearly through its item. Claiming earlier would unbalance the blocks, and
  /// later would leave the rings empty for a round trip to global memory.
  ptx::Mbarrier next_wanted;
};

/// Given to Loader::load, which must call it once for each item.
class NextItemRequest {
 public:
  FOVEAL_DEVICE explicit NextItemRequest(WorkQueue& queue) : queue_(queue) {}

  FOVEAL_DEVICE void send() const { queue_.next_wanted.arrive(); }

  /// Sends the request when step number `step` is among the last few.
  FOVEAL_DEVICE void send_near_end(int step, int steps) const {
    if (step == greater(steps - kStepsAhead, 0)) send();
  }

 private:
  static constexpr int kStepsAhead = 2;

  WorkQueue& queue_;
};

/// A member that only some configurations have. Mark it [[no_unique_address]].
template <bool kPresent, class T>
struct Optional {
  T value;
};

template <class T>
struct Optional<false, T> {};

/// A consumer thread's place in its block's tile.
struct Seat {
  int warp;

  [[nodiscard]] FOVEAL_DEVICE int group() const { return warp / kWarpsInGroup; }
  [[nodiscard]] FOVEAL_DEVICE int group_row() const { return group() * kWarpgroupRows; }
  [[nodiscard]] FOVEAL_DEVICE int warp_row() const { return warp * kWarpRows; }
  [[nodiscard]] FOVEAL_DEVICE int row() const { return warp_row() + row_in_warp(); }
};

FOVEAL_DEVICE void run_scheduler(WorkQueue& queue, const Schedule& schedule, const rules::Sequences& sequences) {
  Ring ring(queue.slots, queue.barriers);
  int item = ptx::block_index();
  for (u32 parity = 0;; parity ^= 1) {
    ptx::Mbarrier& filled = ring.claim();
    ring.stage() = schedule.work(sequences, item);
    filled.arrive();
    if (!ring.stage().exists()) return;
    ring.advance();
    queue.next_wanted.wait(parity);
    item = ptx::block_count() + (schedule.state != nullptr ? atomicAdd(&schedule.state->claimed, 1) : item);
  }
}

/// Kernel supplies Params, Shared (with init), Loader (with load), Consumer (with compute and retire) and
/// kConsumers.
template <class Kernel>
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
  if (ptx::thread_index() == 0) {
    block.barriers.init(kConsumerWarps);
    block.queue.barriers.init(kConsumerWarps);
    block.queue.next_wanted.init(1);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::follow_previous_kernel();

  // The first warpgroup needs few registers and gives the rest of its share to the consumers.
  constexpr int kProducerRegisters = Kernel::kConsumers == 3 ? 32 : 24;
  constexpr int kConsumerRegisters = Kernel::kConsumers == 3 ? 160 : 240;
  const int warp = ptx::warp_index();
  Ring queue(block.queue.slots, block.queue.barriers);
  if (warp < kWarpsInGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0 && ptx::elect_one()) {
      // The scheduler is never more than an item ahead of the loader, so the loader need not release slots.
      typename Kernel::Loader loader(params, block.tiles, block.barriers);
      for (; queue.wait().exists(); queue.advance()) loader.load(queue.stage(), NextItemRequest(block.queue));
    } else if (warp == 1 && ptx::elect_one()) {
      run_scheduler(block.queue, params.schedule, params.attention.sequences);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    typename Kernel::Consumer consumer(params, block.tiles, block.barriers, Seat{warp - kWarpsInGroup});
    for (; queue.wait().exists(); queue.release()) consumer.compute(queue.stage());
    consumer.retire();
  }
}

}  // namespace foveal::sm90
