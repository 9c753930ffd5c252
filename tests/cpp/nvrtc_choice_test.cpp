#include "cuda/runtime/nvrtc_choice.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace foveal::cuda::nvrtc {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

struct ChooseNvrtc : testing::Test {
  const Release v12_4{12, 4, {75, 80, 86, 87, 89, 90}};
  const Release v12_8{12, 8, {75, 80, 86, 87, 89, 90, 100, 101, 120}};
  const Release v13_0{13, 0, {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121}};

  static std::string chosen(const std::vector<Release>& found, int capability, int driver) {
    const auto choice = choose(found, {.capability = capability, .driver = driver});
    if (!choice) return "none";
    return found[choice->release].version() + " for " + std::to_string(choice->architecture) +
           (choice->loadable ? "" : ", not loadable");
  }

  static std::string refusal(const std::vector<Release>& found, int capability, int driver) {
    return why_none_serves(found, {.capability = capability, .driver = driver});
  }
};

TEST_F(ChooseNvrtc, AKnownGpuGetsItsOwnArchitecture) {
  for (const int capability : v13_0.architectures) {
    EXPECT_EQ(chosen({v13_0}, capability, 13), "13.0 for " + std::to_string(capability));
  }
}

TEST_F(ChooseNvrtc, ANewerGpuGetsTheNewestArchitectureThatRunsOnIt) {
  EXPECT_EQ(chosen({v12_8}, 121, 13), "12.8 for 120");
  EXPECT_EQ(chosen({v13_0}, 107, 13), "13.0 for 103");
  EXPECT_EQ(chosen({v13_0}, 102, 13), "13.0 for 100");
  EXPECT_EQ(chosen({v12_8}, 110, 13), "none");
  EXPECT_EQ(chosen({v12_4}, 100, 12), "none");
}

TEST_F(ChooseNvrtc, TegrasArchitecturesServeNoOtherGpu) {
  EXPECT_EQ(chosen({v12_8}, 103, 13), "12.8 for 100");
  EXPECT_EQ(chosen({v12_8}, 101, 12), "12.8 for 101");
}

TEST_F(ChooseNvrtc, TheFirstThatServesIsTaken) {
  EXPECT_EQ(chosen({v12_4, v12_8, v13_0}, 90, 13), "12.4 for 90");
  EXPECT_EQ(chosen({v12_4, v12_8, v13_0}, 103, 13), "12.8 for 100");
  EXPECT_EQ(chosen({v12_4, v12_8, v13_0}, 110, 13), "13.0 for 110");
  EXPECT_EQ(chosen({}, 90, 13), "none");
}

TEST_F(ChooseNvrtc, OneBeyondTheDriverIsTheLastResort) {
  EXPECT_EQ(chosen({v13_0, v12_8}, 90, 12), "12.8 for 90");
  EXPECT_EQ(chosen({v13_0, v12_4}, 120, 12), "13.0 for 120, not loadable");
  EXPECT_EQ(chosen({v13_0, v12_8}, 90, 0), "13.0 for 90");
  EXPECT_EQ(chosen({v13_0, v12_8}, 90, 14), "13.0 for 90");
}

TEST_F(ChooseNvrtc, ARefusalNamesEachFaultOnceAndAPackageThatSuitsTheDriver) {
  EXPECT_THAT(refusal({v13_0, v12_4, v13_0}, 120, 12),
              testing::StartsWith("NVRTC 13.0 makes kernels that this driver, for CUDA 12, cannot load; "
                                  "NVRTC 12.4 does not know GPUs of compute capability 12.0; "
                                  "install one with `pip install --upgrade nvidia-cuda-nvrtc-cu12`"));
  EXPECT_THAT(refusal({v12_8}, 110, 13), AllOf(HasSubstr("nvidia-cuda-nvrtc==13.*"), Not(HasSubstr("cu12"))));
  EXPECT_THAT(refusal({}, 90, 12), AllOf(HasSubstr("was not found"), HasSubstr("nvidia-cuda-nvrtc-cu12")));
}

}  // namespace
}  // namespace foveal::cuda::nvrtc
