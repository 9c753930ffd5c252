// Threads and their scratch memory.
#pragma once

#include <functional>
#include <memory>

#include "foveal/foveal.h"
#include "rules/portable.h"

namespace foveal::cpu {

/// A few dozen scalar instructions cost about this many vectorised multiplications.
inline constexpr double kScalarCost = 128;

int thread_count(const Resources& resources);

/// Runs task(0) to task(count - 1), handing them out in order to whichever thread is free. `largest_cost`
/// bounds one task's multiplications: cheap tasks are handed out in batches, or left to the calling thread.
/// If tasks throw, one of the exceptions is rethrown at the end.
void parallel_for(i64 count, double largest_cost, int threads, const std::function<void(i64)>& task);

/// The calling thread's own Scratch, which it keeps for later calls.
template <class Scratch>
Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

}  // namespace foveal::cpu
