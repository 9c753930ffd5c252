// Sums in global memory, to which many blocks add.
#pragma once

#include "kernels/ptx/numbers.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal {

/// What many blocks add to, for inputs of that type; see cuda/plan/sum_types.h.
template <class Element>
using AtomicSum = Either<kSame<Element, float>, double, float>;

/// Each lane of a warp adds four values. Hopper adds 16 bytes at once. Earlier GPUs add single floats, so
/// there the lanes interleave, and each addition still fills its sectors.
using WarpSums = float[ptx::kWarpSize][4];

FOVEAL_DEVICE void add_to_sums(WarpSums& sums, const float* four) {
#if __CUDA_ARCH__ >= 900
  ptx::add_four_to_global(sums[ptx::lane()], four);
#else
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) ptx::add_to_global(&sums[8 * i + ptx::lane() / 4][ptx::lane() % 4], four[i]);
#endif
}

FOVEAL_DEVICE Vector<float, 4> read_sums(const WarpSums& sums) {
#if __CUDA_ARCH__ >= 900
  return *reinterpret_cast<const Vector<float, 4>*>(sums[ptx::lane()]);
#else
  Vector<float, 4> four;
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) four.values[i] = sums[8 * i + ptx::lane() / 4][ptx::lane() % 4];
  return four;
#endif
}

}  // namespace foveal
