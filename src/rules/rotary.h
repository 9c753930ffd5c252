// Rotary embedding: which channels form pairs, and how a pair turns.
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// Only the first 2 * pairs channels turn.
struct Rotation {
  int pairs = 0;
  bool interleaved = false;

  [[nodiscard]] FOVEAL_PORTABLE bool turns(int channel) const { return channel < 2 * pairs; }

  [[nodiscard]] FOVEAL_PORTABLE bool is_second(int channel) const {
    return interleaved ? (channel & 1) != 0 : channel >= pairs;
  }

  /// The channel's column in the tables.
  [[nodiscard]] FOVEAL_PORTABLE int pair(int channel) const {
    if (interleaved) return channel >> 1;
    return is_second(channel) ? channel - pairs : channel;
  }

  /// The other channel of the pair.
  [[nodiscard]] FOVEAL_PORTABLE int partner(int channel) const {
    if (interleaved) return channel ^ 1;
    return is_second(channel) ? channel - pairs : channel + pairs;
  }
};

/// One channel of a pair after the turn. Math::product is never fused with the sum, so that every back end
/// gets the same bits.
template <class Math>
FOVEAL_PORTABLE float turned(float own, float partner, bool is_second, float cos, float sin) {
  return Math::product(own, cos) + Math::product(is_second ? partner : -partner, sin);
}

}  // namespace foveal::rules
