// Chooses the instruction set.
#include <fmt/format.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace foveal::cpu {
namespace {

const Kernels& choose_kernels() {
  const char* const setting = std::getenv("FOVEAL_CPU_ISA");
  const std::string cap = setting != nullptr && *setting != '\0' ? setting : "avx512";
  if (cap != "baseline" && cap != "avx2" && cap != "avx512") {
    throw std::invalid_argument(
        fmt::format("FOVEAL_CPU_ISA is '{}'; set it to baseline, avx2 or avx512, or unset it", cap));
  }
#ifdef __x86_64__
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (has_avx512 && cap == "avx512") return kAvx512Kernels;
  if (has_avx2 && cap != "baseline") return kAvx2Kernels;
#endif
  return kBaselineKernels;
}

}  // namespace

const Kernels& chosen_kernels() {
  static const Kernels& kernels = choose_kernels();
  return kernels;
}

const char* instruction_set() { return chosen_kernels().name; }

}  // namespace foveal::cpu
