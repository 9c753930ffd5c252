// The arguments of the test kernels, for both the host compiler and NVRTC. "Fragments" are the registers of
// one thread after another; an "image" is a tile as it lies in shared memory.
#pragma once

#include "kernels/families/sm90/tile_source.h"
#include "kernels/scores/attention.h"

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
  unsigned short* images = nullptr;
};

/// Multiplies [kRows x kDepth] by [kDepth x width], with one block for each form of A.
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
    return (form * kThreads + thread) * (width / 2);
  }
};

/// Adds up the products of one [16 x kSize] with kSteps square tiles, in each block.
struct WarpProductParams {
  static constexpr int kSize = 32;
  static constexpr int kSteps = 5;
  /// The others arrive as zeros.
  static constexpr int kRowsInLastStep = 21;

  const unsigned short* a_fragments = nullptr;
  const unsigned short* b = nullptr;
  /// For each lane: its part of the product with the tiles' rows, then with their columns.
  float* sums = nullptr;
};

struct NumberInputs {
  float x = 0;
  float y = 0;
  float z = 0;
  u32 low = 0;
  u32 high = 0;
  u32 choice = 0;
};

struct NumberResults {
  /// Each for fp16, then bf16: the pair (x, y); x alone; the number whose bits are the input's index.
  u32 packed[2];
  u32 narrowed[2];
  float widened[2];
  /// Both elements of the pair `low`.
  float unpacked[2][2];
  /// Both pairs of the four e4m3 numbers in `low`.
  u32 widened_pairs[2][2];
  u32 pairs_widened_by_bits[2];
  float exp2;
  float log2;
  float reciprocal;
  float sqrt;
  float tanh;
  float fp32_tanh;
  float abs;
  float max;
  /// x * y + z with a rounded product, with a rounded sum, and fused.
  float product_plus_z;
  float sum_of_product;
  float fused;
  float infinity;
  /// Of the input's index modulo 33.
  u32 low_bits;
  u32 picked_bytes;
  /// Of `low`.
  int bit_count;
};

/// One thread for each input.
struct NumbersParams {
  const NumberInputs* inputs = nullptr;
  NumberResults* results = nullptr;
};

struct WarpResults {
  int warp_index;
  /// From the last lane, and from the lane that this thread's value names, modulo 32.
  int value_of_last_lane;
  int value_of_named_lane;
  /// With 1, 2, 4, 8 and 16 as the lane bits.
  u32 exchanged_words[5];
  float exchanged_floats[5];
  float quad_max;
  float quad_sum;
  /// Of the words 4 * value + i.
  u32 transposed[4];
  /// Of value * kScramble.
  u32 transposed_nibbles;
  /// The lanes whose value is a multiple of 3.
  u32 lanes_where;
  /// Whether any lane's value is a multiple of 64.
  int any_lane;
  /// From two elections.
  int elected[2];
};

/// One value and one result for each thread.
struct WarpParams {
  /// Spreads a small value over all the nibbles of a word.
  static constexpr u32 kScramble = 0x9e3779b9;

  const int* values = nullptr;
  WarpResults* results = nullptr;
};

/// Two warpgroups take turns, and each writes its number to the log on its turn.
struct TurnsParams {
  int rounds = 0;
  int* log = nullptr;
};

/// Passes `steps` stages of input through a ring. Each consumer warp writes out all that it sees.
struct RingParams {
  static constexpr int kConsumerWarps = 4;
  static constexpr int kProducerWarps = 2;
  static constexpr int kStageWords = 256;

  int stages = 0;
  int steps = 0;
  /// Whether one producer has TMA fill the stages, with the step as their note, or all producers
  /// store a share.
  bool bulk = false;
  const u32* input = nullptr;
  u32* seen = nullptr;
  int* notes_seen = nullptr;
};

/// Each block adds two rows of `terms` to `sums`, through the same shared memory.
struct AddFloatsParams {
  static constexpr int kCount = 1028;

  const float* terms = nullptr;
  float* sums = nullptr;
};

/// Thread i of the grid adds term i to sum i % kSums.
struct AddToGlobalParams {
  static constexpr int kThreads = 128;
  static constexpr int kSums = 7;

  const float* terms = nullptr;
  float* sums = nullptr;
};

/// Reads one tile into registers, and writes another from registers.
struct SharedTileParams {
  static constexpr int kRows = 128;
  static constexpr int kColumns = 144;
  static constexpr int kThreads = 2 * kRows;

  const unsigned short* image = nullptr;
  unsigned short* fragments_read = nullptr;
  const float* fragments = nullptr;
  unsigned short* image_written = nullptr;
};

/// Each warp reads 16 columns of a tile, and each thread widens its elements.
struct ColumnsParams {
  static constexpr int kRows = 80;
  static constexpr int kColumns = 144;
  static constexpr int kThreads = 2 * kColumns;

  const unsigned short* image = nullptr;
  float* fragments = nullptr;
};

/// Each thread stores four floats into shared memory, the last thread's first.
struct StoreFloatsParams {
  static constexpr int kThreads = 64;

  const float* fragments = nullptr;
  float* image = nullptr;
};

/// One warp for each interval, and a result for each lane and tile width.
struct SlotsParams {
  static constexpr int kWidths = 3;

  const Interval* intervals = nullptr;
  u32* slots = nullptr;

  FOVEAL_PORTABLE static constexpr int width(int which) { return which == 0 ? 16 : 32 + 48 * which; }
};

/// A warpgroup stores 64 rows from `first_row` of the sequence's queries.
struct StoreParams {
  Rows tensor{};
  rules::Sequence sequence{};
  int head = 0;
  int first_row = 0;
  int first_column = 0;
  /// The accumulator's: 16, 80 or 128.
  int columns = 0;
  const float* fragments = nullptr;
};

/// A warpgroup applies dropout to its 64 rows of a tile, in place.
struct DropParams {
  rules::DropoutTerms terms{};
  rules::Origin origin{};
  rules::Sequence sequence{};
  int head = 0;
  int first_row = 0;
  int first_column = 0;
  float* fragments = nullptr;
};

}  // namespace foveal::test
