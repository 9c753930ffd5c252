// The argument of the kernels that quantise. The host fills it in, so this is plain C++.
#pragma once

#include "kernels/tiles/rows.h"
#include "rules/feedback.h"

namespace foveal::quantising {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;

/// A warp measures this many keys: the sum of each channel, then the largest magnitudes of K and of V.
inline constexpr int kMeasuredRows = 64;
inline constexpr int kMagnitudes = 2;

/// A lane's share of 16 x 8 elements of F, in bf16, as the right factor of a product.
struct alignas(8) FeedbackPiece {
  u32 upper;
  u32 lower;
};

/// An F is stored by blocks of 8 columns, each with those strips of 16 rows that begin above it.
constexpr int first_strip(int block) { return block * block / 4; }
constexpr int feedback_pieces(int group) { return 32 * first_strip(group / rules::kFeedbackBlock); }

/// A warp makes 16 rows of C. The block's memory holds some queries, and later C.
constexpr int fit_threads(int group) { return 2 * group; }
inline constexpr int kStagedSamples = 256;
constexpr int fit_shared_bytes(int group) {
  return round_up(greater(kStagedSamples * round_up(2 * group, 128), group * (group + 1) * 4), 1024);
}

struct Quantised {
  Rows wide{};
  Rows narrow{};
  Rows scale{};
};

struct Params {
  rules::Sequences sequences{};
  int query_heads = 0;
  int key_heads = 0;
  Divisor group_size{};
  bool centres = false;
  Quantised q{};
  Quantised k{};
  Quantised v{};
  Rows shift{};
  /// The tiles that keys are rounded in, over all heads.
  int key_tiles = 0;
  /// [B, Hk, groups, pieces]
  FeedbackPiece* feedback = nullptr;
  /// [TileNumbers, Hk, kWarps, channels + kMagnitudes]
  float* measures = nullptr;
  /// [B, Hk, channels]
  float* means = nullptr;
};

}  // namespace foveal::quantising
