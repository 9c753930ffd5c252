// The little that code shared by the host compiler and NVRTC needs. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC__
#define FOVEAL_PORTABLE __host__ __device__ __forceinline__
#else
// Forced, so that a rule takes on the instruction set of the CPU kernel that calls it.
#define FOVEAL_PORTABLE __attribute__((always_inline)) inline
#endif

namespace foveal {

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

// NOLINTBEGIN(modernize-use-std-numbers)
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
// NOLINTEND(modernize-use-std-numbers)

template <class T>
FOVEAL_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FOVEAL_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FOVEAL_PORTABLE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
FOVEAL_PORTABLE constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
FOVEAL_PORTABLE constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

/// The half-open range [begin, end). It is empty when end <= begin.
struct Interval {
  int begin = 0;
  int end = 0;

  [[nodiscard]] FOVEAL_PORTABLE constexpr int size() const { return greater(end - begin, 0); }
  [[nodiscard]] FOVEAL_PORTABLE constexpr bool contains(int at) const { return begin <= at && at < end; }
};

}  // namespace foveal
