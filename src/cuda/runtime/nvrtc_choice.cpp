#include "cuda/runtime/nvrtc_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace foveal::cuda::nvrtc {
namespace {

/// Tegra chips, whose cubins run on no other GPU.
constexpr std::array kTegra{87, 88, 101};

/// A cubin also runs on the later GPUs of its major version.
bool runs_on(int architecture, int capability) {
  if (architecture == capability) return true;
  return architecture / 10 == capability / 10 && architecture < capability &&
         std::ranges::count(kTegra, architecture) == 0;
}

std::optional<int> architecture_for(const Release& release, int capability) {
  std::optional<int> newest;
  for (const int architecture : release.architectures) {
    if (runs_on(architecture, capability)) newest = std::max(newest.value_or(0), architecture);
  }
  return newest;
}

/// A driver loads the cubins of every release of its own major version, later ones included.
bool is_loadable(const Release& release, int driver) { return driver == 0 || release.major <= driver; }

}  // namespace

std::optional<Choice> choose(std::span<const Release> found, Target target) {
  std::optional<Choice> first;
  for (std::size_t at = 0; at < found.size(); ++at) {
    const std::optional<int> architecture = architecture_for(found[at], target.capability);
    if (!architecture) continue;
    const Choice choice{
        .release = at, .architecture = *architecture, .loadable = is_loadable(found[at], target.driver)};
    if (choice.loadable) return choice;
    if (!first) first = choice;
  }
  return first;
}

std::string why_none_serves(std::span<const Release> found, Target target) {
  const std::string gpus =
      fmt::format("GPUs of compute capability {}.{}", target.capability / 10, target.capability % 10);
  std::string text =
      found.empty() ? "NVRTC 12 or 13, which compiles foveal's GPU kernels, was not found; " : "";
  for (const Release& release : found) {
    const std::string fault =
        is_loadable(release, target.driver)
            ? fmt::format("NVRTC {} does not know {}; ", release.version(), gpus)
            : fmt::format("NVRTC {} makes kernels that this driver, for CUDA {}, cannot load; ",
                          release.version(), target.driver);
    if (text.find(fault) == std::string::npos) text += fault;
  }
  const bool needs_12 = target.driver == 12;
  return fmt::format(
      "{}install one with `pip install --upgrade {}`, or put the lib64 folder of the latest CUDA {} toolkit "
      "on LD_LIBRARY_PATH",
      text, needs_12 ? "nvidia-cuda-nvrtc-cu12" : "'nvidia-cuda-nvrtc==13.*'", needs_12 ? "12" : "13");
}

}  // namespace foveal::cuda::nvrtc
