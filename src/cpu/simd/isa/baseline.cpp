// The kernels for any CPU: SSE2 on x86-64, Neon on Arm.
#include "cpu/simd/isa/entry_points.h"

const foveal::cpu::Kernels foveal::cpu::kBaselineKernels = baseline::entry_points("baseline");
