// Floats on the heap that start on a cache line.
#pragma once

#include <memory>
#include <new>

#include "cpu/tiling.h"
#include "rules/portable.h"

namespace foveal::cpu {

class AlignedFloats {
 public:
  AlignedFloats() = default;

  /// They have no values yet.
  explicit AlignedFloats(i64 count) : floats_(new (kAlignment) float[count]) {}

  [[nodiscard]] float* data() const { return floats_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};

  struct Free {
    void operator()(float* floats) const { ::operator delete[](floats, kAlignment); }
  };

  std::unique_ptr<float, Free> floats_;
};

}  // namespace foveal::cpu
