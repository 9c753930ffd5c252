// Stored dS keeps within the memory that docs/api.md promises.
#include <gtest/gtest.h>

#include <algorithm>

#include "../core/valid_call.h"
#include "cuda/families/sm90/backward_tiling.h"
#include "cuda/families/sm90/stored/plan.h"

namespace foveal::cuda::sm90 {
namespace {

class StoredMemory : public core::MakeProblem {
 protected:
  /// For one causal sequence with one key head. 0 if dS is not stored.
  i64 bytes(i64 length, i64 heads) {
    reset();
    const core::Shape q{1, length, heads, 256};
    const core::Shape k{1, length, 1, 256};
    backward_ = {.q = input(q),
                 .k = input(k),
                 .v = input(k),
                 .out = input(q),
                 .stats = input({1, heads, length, 2}, DType::float32),
                 .grad_out = input(q),
                 .grad_q = output(q),
                 .grad_k = output(k),
                 .grad_v = output(k)};
    options_.mask.causal = true;
    const core::BackwardProblem problem = backward();
    const DeviceInfo device = typical_device(90);
    const BackwardTiling tiling = choose_backward_tiling(problem, device);
    LaunchPlan plan(0);
    if (tiling.stored) static_cast<void>(stored::StoredPlan(plan, problem, device, *tiling.stored));
    return static_cast<i64>(plan.workspace_bytes());
  }
};

TEST_F(StoredMemory, IsAtMostSixTimesQAndAGibibyte) {
  constexpr i64 kCounters = 1 << 16;
  int stored = 0;
  for (const i64 heads : {2, 8, 16}) {
    for (i64 length = 2000; length <= 60'000; length += 1000) {
      const i64 limit = std::clamp<i64>(6 * length * heads * 256 * 2, 96 << 20, 1 << 30);
      const i64 taken = bytes(length, heads);
      EXPECT_LE(taken, limit + kCounters) << length << " tokens, " << heads << " heads";
      stored += taken > 0 ? 1 : 0;
    }
  }
  EXPECT_GT(stored, 50);
}

}  // namespace
}  // namespace foveal::cuda::sm90
