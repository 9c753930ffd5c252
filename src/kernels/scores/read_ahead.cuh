// A load from L2 outlasts the product that it could hide under, so it must begin a step before it is needed.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveal {

/// Holds `read(column)` for the tile that begins at some column.
template <class Read, int kColumns>
class ReadAhead {
 public:
  FOVEAL_DEVICE explicit ReadAhead(const Read& read) : read_(read) {}

  FOVEAL_DEVICE auto at(int column) {
    if (column != held_) load(column);
    return value_;
  }

  /// Tiles come last to first, so it guesses that the next one lies just before. Call it only after the value
  /// has been used: a wait for one load is a wait for all that the same instruction has begun.
  FOVEAL_DEVICE void move_past(int column) {
    if (column == held_) load(greater(column - kColumns, 0));
  }

 private:
  FOVEAL_DEVICE void load(int column) { held_ = column, value_ = read_(column); }

  Read read_;
  int held_ = -1;
  decltype(read_(0)) value_;
};

}  // namespace foveal
