// The axes that a tensor argument must have, and what each of them means.
#pragma once

#include <array>
#include <cstddef>

#include "rules/sequences.h"

namespace foveal::core {

struct Axis {
  const char* label = "";
  i64 size = 0;
  i64 rules::Strides::* stride = nullptr;
};

class Form {
 public:
  /// This form with one more axis at the end.
  [[nodiscard]] Form operator+(const Axis& axis) const {
    Form longer = *this;
    longer.axes_[longer.rank_++] = axis;
    return longer;
  }

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] const Axis& operator[](std::size_t axis) const { return axes_[axis]; }

 private:
  std::array<Axis, 5> axes_{};
  std::size_t rank_ = 0;
};

}  // namespace foveal::core
