// The counter-based generator Philox4x32 of Salmon, Moraes, Dror and Shaw (2011).
#pragma once

#include "rules/portable.h"

namespace foveal::rules {

/// 128 random bits that depend on the counter and the key alone.
struct Philox {
  /// The fewest with which its authors found it to pass BigCrush.
  static constexpr int kRounds = 7;

  u32 words[4];

  FOVEAL_PORTABLE constexpr Philox(const u32 (&counter)[4], u64 key)
      : words{counter[0], counter[1], counter[2], counter[3]} {
    for (u32 round = 0; round < kRounds; ++round) {
      const u64 first = u64{words[0]} * 0xd2511f53U;
      const u64 second = u64{words[2]} * 0xcd9e8d57U;
      words[0] = static_cast<u32>(second >> 32) ^ words[1] ^ (static_cast<u32>(key) + round * 0x9e3779b9U);
      words[1] = static_cast<u32>(second);
      words[2] =
          static_cast<u32>(first >> 32) ^ words[3] ^ (static_cast<u32>(key >> 32) + round * 0xbb67ae85U);
      words[3] = static_cast<u32>(first);
    }
  }
};

}  // namespace foveal::rules
