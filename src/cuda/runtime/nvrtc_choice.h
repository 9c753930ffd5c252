// Which of the NVRTCs that were found compiles for a GPU, and for which architecture.
#pragma once

#include <fmt/format.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace foveal::cuda::nvrtc {

struct Release {
  int major = 0;
  int minor = 0;
  /// The compute capabilities that it knows, such as 90.
  std::vector<int> architectures{};

  [[nodiscard]] std::string version() const { return fmt::format("{}.{}", major, minor); }
};

struct Target {
  int capability = 0;
  /// The major version of CUDA that the driver is for; 0 if there is no driver.
  int driver = 0;
};

struct Choice {
  std::size_t release = 0;
  int architecture = 0;
  /// If not, its kernels are of use only on a machine with a later driver.
  bool loadable = false;
};

/// The first release whose kernels run on the GPU and can be loaded by the driver, or else the first whose
/// kernels run on the GPU.
std::optional<Choice> choose(std::span<const Release> found, Target target);

/// For when there is no loadable choice: what is wrong with each release, and what to install.
std::string why_none_serves(std::span<const Release> found, Target target);

}  // namespace foveal::cuda::nvrtc
