// Rings of mbarriers, named barriers, bulk copies and atomic sums.
#include <numeric>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "device/params.h"
#include "harness.h"
#include "mismatches.h"

namespace foveal::test {
namespace {

class GpuRing : public testing::TestWithParam<std::tuple<int, bool>> {};

TEST_P(GpuRing, ShowsEveryStageToEveryWarp) {
  const Kernel kernel("synchronisation.cuh", "PassThroughRing",
                      32 * (RingParams::kConsumerWarps + RingParams::kProducerWarps));
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr int kSteps = 1001;
  constexpr int kWords = RingParams::kStageWords;
  const auto [stages, bulk] = GetParam();
  std::vector<u32> input(std::size_t{kSteps} * kWords);
  std::iota(input.begin(), input.end(), 1);
  const DeviceArray device_input(input);
  const DeviceArray<u32> device_seen(RingParams::kConsumerWarps * input.size(), 0);
  const DeviceArray<int> device_notes(std::size_t{RingParams::kConsumerWarps} * kSteps, -1);
  kernel.run(RingParams{stages, kSteps, bulk, device_input.data(), device_seen.data(), device_notes.data()});

  const std::vector<u32> seen = device_seen.read();
  Mismatches mismatches("words seen");
  for (int warp = 0; warp < RingParams::kConsumerWarps; ++warp) {
    for (int i = 0; i < std::ssize(input); ++i) {
      mismatches.compare(seen[warp * input.size() + i], input[i],
                         {{"warp", warp}, {"step", i / kWords}, {"word", i % kWords}});
    }
  }
  if (!bulk) return;
  const std::vector<int> notes = device_notes.read();
  Mismatches wrong_notes("notes seen");
  for (int i = 0; i < std::ssize(notes); ++i) {
    wrong_notes.compare(notes[i], i % kSteps, {{"warp", i / kSteps}, {"step", i % kSteps}});
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuRing, testing::Combine(testing::Values(1, 2, 4), testing::Bool()),
                         [](const auto& test) {
                           return std::to_string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_bulk_loads" : "_stores");
                         });

TEST(GpuNamedBarriers, MakeWarpgroupsTakeTurns) {
  const Kernel kernel("synchronisation.cuh", "TakeTurns", 256);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr int kRounds = 100;
  const DeviceArray<int> device_log(std::size_t{2} * kRounds, -1);
  kernel.run(TurnsParams{kRounds, device_log.data()});
  const std::vector<int> log = device_log.read();
  Mismatches mismatches("the warpgroup whose turn it was");
  for (int turn = 0; turn < 2 * kRounds; ++turn) mismatches.compare(log[turn], turn % 2, {{"turn", turn}});
}

TEST(GpuBulkAdd, LosesNoTermAndTouchesNothingElse) {
  const Kernel kernel("synchronisation.cuh", "AddFloats", 128);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr int kBlocks = 200;
  constexpr int kCount = AddFloatsParams::kCount;
  constexpr int kMargin = 4;
  std::vector<float> expected(kCount + 2 * kMargin, 0.5F);
  const DeviceArray device_sums(expected);
  std::vector<float> terms(std::size_t{2} * kBlocks * kCount);
  std::mt19937 random(1);
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i] = static_cast<float>(1 + random() % 1000);
    expected[kMargin + i % kCount] += terms[i];
  }
  const DeviceArray device_terms(terms);
  kernel.run(AddFloatsParams{device_terms.data(), device_sums.data() + kMargin}, kBlocks);

  const std::vector<float> sums = device_sums.read();
  Mismatches mismatches("sums");
  for (int i = 0; i < std::ssize(sums); ++i)
    mismatches.compare(sums[i], expected[i], {{"element", i - kMargin}});
}

TEST(GpuAddToGlobal, LosesNoTermAndTouchesNothingElse) {
  using Params = AddToGlobalParams;
  const Kernel kernel("synchronisation.cuh", "AddToGlobal", Params::kThreads);
  FOVEAL_SKIP_WITHOUT_GPU(kernel);

  constexpr int kBlocks = 200;
  std::vector<float> expected(Params::kSums + 2, 0.5F);
  const DeviceArray device_sums(expected);
  std::vector<float> terms(std::size_t{kBlocks} * Params::kThreads);
  std::mt19937 random(1);
  // Sums stay below 2^23, so they are exact in any order.
  for (std::size_t i = 0; i < terms.size(); ++i) {
    terms[i] = static_cast<float>(1 + random() % 1000);
    expected[1 + i % Params::kSums] += terms[i];
  }
  const DeviceArray device_terms(terms);
  kernel.run(Params{device_terms.data(), device_sums.data() + 1}, kBlocks);
  EXPECT_EQ(device_sums.read(), expected);
}

}  // namespace
}  // namespace foveal::test
