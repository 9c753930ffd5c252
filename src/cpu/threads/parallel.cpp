#include "cpu/threads/parallel.h"

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <exception>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace foveal::cpu {
namespace {

/// Some ten microseconds of work, next to which waking a thread or taking a task costs little.
constexpr double kBatchCost = 1 << 18;

/// While it lives, this thread's subnormal results become zero. Tiny probabilities would make many of them,
/// and each can cost an x86 core over a hundred cycles.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace

int thread_count(const Resources& resources) {
  return resources.threads > 0 ? resources.threads : omp_get_max_threads();
}

void parallel_for(i64 count, double largest_cost, int threads, const std::function<void(i64)>& task) {
  if (count == 0) return;
  const auto batch = static_cast<i64>(std::ceil(kBatchCost / std::max(largest_cost, 1.0)));
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads) if (count > batch)
  {
    [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for schedule(dynamic, batch) nowait
    for (i64 index = 0; index < count; ++index) {
      try {
        task(index);
      } catch (...) {
#pragma omp critical(foveal_failure)
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace foveal::cpu
