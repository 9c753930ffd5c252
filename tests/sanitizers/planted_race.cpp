// Two tasks write to one number. ThreadSanitizer must report it, or openmp_order.cpp hides real races too.

#include <atomic>

#include "cpu/threads/parallel.h"

int main() {
  constexpr double kCostly = 1e9;
  // Relaxed, so it makes two threads take turns without ordering their writes.
  std::atomic<int> writes = 0;
  const auto wait_for = [&](foveal::i64 count) {
    while (writes.load(std::memory_order_relaxed) < count) continue;
  };
  int shared = 0;
  foveal::cpu::parallel_for(2, kCostly, 2, [&](foveal::i64 task) {
    wait_for(task);
    ++shared;
    writes.fetch_add(1, std::memory_order_relaxed);
    wait_for(2);
  });
}
