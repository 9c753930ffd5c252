// The hardware's layouts and number formats in scalar form. This shares no code with the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::test {

using u16 = unsigned short;

/// A NaN in both 16-bit formats.
inline constexpr u16 kPoison = 0xffff;

struct Cell {
  int row;
  int column;
};

/// Where a thread's element number `index` lies in an accumulator or a register operand. Each warp has 16
/// rows.
inline Cell fragment_cell(int thread, int index) {
  const int lane = thread % 32;
  return {thread / 32 * 16 + lane / 4 + (index % 4 < 2 ? 0 : 8), index / 4 * 8 + lane % 4 * 2 + index % 2};
}

/// A shared tile of 16-bit elements: panels of 64 columns, with address bits 7 to 9 flipping bits 4 to 6.
struct TileLayout {
  int rows;
  int columns;

  [[nodiscard]] int stored_columns() const { return (columns + 63) / 64 * 64; }
  [[nodiscard]] int size() const { return rows * stored_columns(); }

  [[nodiscard]] int index(int row, int column) const {
    const int byte = (column / 64 * rows + row) * 128 + column % 64 * 2;
    return (byte ^ (byte >> 3 & 0x70)) / 2;
  }

  /// The tile's memory, with poison in the unused part of the last panel.
  template <class ElementAt>
  [[nodiscard]] std::vector<u16> image(ElementAt element_at) const {
    std::vector<u16> memory(size(), kPoison);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) memory[index(row, column)] = element_at(row, column);
    }
    return memory;
  }
};

inline float decode_e4m3(unsigned byte) {
  const auto magnitude = static_cast<int>(byte & 0x7f);
  if (magnitude == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const int field = std::max(magnitude >> 3, 1);
  const float value = std::ldexp(static_cast<float>(magnitude - 8 * (field - 1)), field - 10);
  return byte < 0x80 ? value : -value;
}

/// A 16-bit floating-point format.
class Format {
 public:
  explicit Format(DType dtype) : fraction_bits_(dtype == DType::float16 ? 10 : 7) {}

  [[nodiscard]] float decode(u16 bits) const {
    const int magnitude = bits & 0x7fff;
    if (magnitude > infinity()) return std::numeric_limits<float>::quiet_NaN();
    const int field = std::max(magnitude >> fraction_bits_, 1);
    const int significand = magnitude - ((field - 1) << fraction_bits_);
    const float value = magnitude == infinity()
                            ? std::numeric_limits<float>::infinity()
                            : std::ldexp(static_cast<float>(significand), field - bias() - fraction_bits_);
    return bits == magnitude ? value : -value;
  }

  /// Rounds to nearest, ties to even.
  [[nodiscard]] u16 encode(float value) const {
    if (std::isnan(value)) return 0x7fff;
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return static_cast<u16>(sign | infinity());
    const int exponent = std::max(std::ilogb(value), 1 - bias());
    const auto significand =
        static_cast<int>(std::lrint(std::ldexp(std::abs(value), fraction_bits_ - exponent)));
    const int magnitude = ((exponent + bias() - 1) << fraction_bits_) + significand;
    return static_cast<u16>(sign | std::min(magnitude, infinity()));
  }

 private:
  [[nodiscard]] int bias() const { return (1 << (14 - fraction_bits_)) - 1; }
  [[nodiscard]] int infinity() const { return (2 * bias() + 1) << fraction_bits_; }

  int fraction_bits_;
};

}  // namespace foveal::test
