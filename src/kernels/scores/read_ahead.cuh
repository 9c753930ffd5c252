// A load from L2 outlasts the product that it could hide under, so it must begin a step before it is needed.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal {

/// Tiles come last to first, so it guesses that the next one lies just before the present one.
template <class Value, int kColumns>
class ReadAhead {
 public:
  /// Returns read(column).
  template <class Read>
  FOVEAL_DEVICE Value at(int column, Read read) {
    if (column != guess_) ahead_ = read(column);
    const Value present = ahead_;
    guess_ = greater(column - kColumns, 0);
    ahead_ = read(guess_);
    return present;
  }

 private:
  int guess_ = -1;
  Value ahead_;
};

}  // namespace foveal
