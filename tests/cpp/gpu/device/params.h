// The arguments of the test kernels, for both the host compiler and NVRTC. "Fragments" are the registers of
// one thread after another; an "image" is a tile as it lies in shared memory.
#pragma once

#include "kernels/params.h"
#include "kernels/sm90/tile_source.h"

namespace foveal::test {

struct TileRequest {
  rules::Sequence sequence{};
  int head = 0;
  int first_row = 0;
};

/// Each block loads one tile of a sequence's keys.
struct LoadTileParams {
  sm90::TileSource source{};
  const TileRequest* requests = nullptr;
  bool prefetch = false;
  unsigned short* images = nullptr;
};

/// Multiplies [kRows x kDepth] by [kDepth x width] for every width, with A in each form.
struct ProductParams {
  static constexpr int kRows = 128;
  /// Reaches into a second panel.
  static constexpr int kDepth = 80;
  static constexpr int kMaxWidth = 256;
  static constexpr int kStoredWidth = kMaxWidth + 64;
  static constexpr int kThreads = 2 * kRows;
  /// A by rows_of, by columns_of, from registers, and from registers while adding.
  static constexpr int kForms = 4;
  /// What an accumulator holds beforehand.
  static constexpr float kInitial = 1000;

  const unsigned short* a_image = nullptr;
  const unsigned short* a_transposed_image = nullptr;
  const unsigned short* a_fragments = nullptr;
  const unsigned short* b_image = nullptr;
  /// B's columns are taken from here on.
  int first = 0;
  float* results = nullptr;

  FOVEAL_PORTABLE static constexpr int result_offset(int width, int form, int thread) {
    return (((width / 16 - 1) * kForms + form) * kThreads + thread) * (kMaxWidth / 2);
  }
};

}  // namespace foveal::test
