// What the lanes of a warp tell each other.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"

namespace foveal::test {
namespace {

constexpr int kThreads = 128;

class GpuWarp : public testing::Test {
 protected:
  void SetUp() override {
    const Kernel kernel("warp.cuh", "Warp", kThreads);
    FOVEAL_SKIP_WITHOUT_GPU(kernel);
    // Distinct odd values in no order, but for a multiple of 64 in warps 1 and 3.
    for (int thread = 0; thread < kThreads; ++thread) values_.push_back(thread * 89 % 131 * 2 + 1);
    values_[32] = 64;
    values_[127] = 128;
    const DeviceArray values(values_);
    const DeviceArray<WarpResults> results(kThreads, {});
    kernel.run(WarpParams{values.data(), results.data()});
    results_ = results.read();
  }

  std::vector<int> values_;
  std::vector<WarpResults> results_;
};

TEST_F(GpuWarp, ShufflesAndVotesReachTheRightLanes) {
  Mismatches mismatches("shuffles");
  for (int thread = 0; thread < kThreads; ++thread) {
    const WarpResults& result = results_[thread];
    mismatches.compare(result.warp_index, thread / 32, {{"warp_index in thread", thread}});
    const auto warp = std::span(values_).subspan(thread - thread % 32, 32);
    mismatches.compare(result.value_of_last_lane, warp[31], {{"last lane in thread", thread}});
    mismatches.compare(result.value_of_named_lane, warp[values_[thread] % 32],
                       {{"named lane in thread", thread}});
    u32 votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= (warp[lane] % 3 == 0 ? 1U : 0U) << lane;
    mismatches.compare(result.lanes_where, votes, {{"lanes_where in thread", thread}});
    mismatches.compare(result.any_lane, thread / 32 % 2, {{"any_lane in thread", thread}});
    for (int bit = 0; bit < 5; ++bit) {
      const int partner = values_[thread ^ (1 << bit)];
      mismatches.compare(result.exchanged_words[bit], partner, {{"word of thread", thread}, {"bit", bit}});
      mismatches.compare(result.exchanged_floats[bit], static_cast<float>(partner),
                         {{"float of thread", thread}, {"bit", bit}});
    }
  }
}

TEST_F(GpuWarp, QuadsReduceAndTranspose) {
  Mismatches mismatches("quads");
  for (int thread = 0; thread < kThreads; ++thread) {
    const WarpResults& result = results_[thread];
    const auto quad = std::span(values_).subspan(thread - thread % 4, 4);
    mismatches.compare(result.quad_max, static_cast<float>(std::ranges::max(quad)),
                       {{"max in thread", thread}});
    mismatches.compare(result.quad_sum, static_cast<float>(std::reduce(quad.begin(), quad.end())),
                       {{"sum in thread", thread}});
    for (int word = 0; word < 4; ++word) {
      mismatches.compare(result.transposed[word], 4 * quad[word] + thread % 4,
                         {{"transpose in thread", thread}, {"word", word}});
    }
  }
}

TEST_F(GpuWarp, NibblesTransposeAcrossQuads) {
  Mismatches mismatches("transpose_nibbles");
  for (int thread = 0; thread < kThreads; ++thread) {
    const int quad = thread % 32 / 4;
    u32 expected = 0;
    for (int other = 0; other < 8; ++other) {
      const u32 word = static_cast<u32>(values_[thread + 4 * (other - quad)]) * WarpParams::kScramble;
      expected |= (word >> (4 * quad)) % 16 << (4 * other);
    }
    mismatches.compare(results_[thread].transposed_nibbles, expected, {{"thread", thread}});
  }
}

TEST_F(GpuWarp, ElectsOneLaneAndAlwaysTheSame) {
  for (int first = 0; first < kThreads; first += 32) {
    int elected = 0;
    for (int thread = first; thread < first + 32; ++thread) {
      elected += results_[thread].elected[0];
      EXPECT_EQ(results_[thread].elected[1], results_[thread].elected[0]) << "thread " << thread;
    }
    EXPECT_EQ(elected, 1) << "warp " << first / 32;
  }
}

}  // namespace
}  // namespace foveal::test
