// What the kernels that quantise have in common: a block takes a tile of one head's rows, each warp a part of
// it, and a few lanes each row.
#pragma once

#include "kernels/ops/quantise/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/tiles/fragment.cuh"

namespace foveal::quantising {

template <class Config>
concept QuantiseConfig = requires {
  typename Config::Element;  // The dtype of q, k and v.
  int{Config::kGroup};       // The channels that one F covers.
  int{Config::kHeadSize};    // Rounded up to whole groups.
  int{Config::kValueSize};   // Rounded up to whole spans.
  bool{Config::kVectors};    // Eight channels move at once.
};

/// A row of a tile, which may lie past the end of its sequence.
struct TileRow {
  rules::Sequence sequence;
  int head;
  int tensor_row;
  bool exists;

  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE Element* in(const Rows& tensor) const {
    return tensor.row<Element>(sequence, head, tensor_row);
  }
};

/// Calls visit(tile) with the first of this warp's `rows`, unless the block has no tile.
template <class Visit>
FOVEAL_DEVICE void with_tile(const Params& params, const rules::Layout& layout, int rows, int heads,
                             int block, Visit visit) {
  NumberedTile tile(params.sequences, layout, {kWarps * rows}, heads, block);
  if (!tile.exists()) return;
  tile.first_row += ptx::warp_index() * rows;
  visit(tile);
}

/// The eight channels from `first`, with zeros for those that do not exist.
template <class Config>
FOVEAL_DEVICE FourWords load_eight(const Rows& tensor, const TileRow& row, int first) {
  const auto* from = row.in<const unsigned short>(tensor);
  FourWords words{};
  if constexpr (Config::kVectors) {
    if (row.exists && first < tensor.width) words = *reinterpret_cast<const FourWords*>(from + first);
  } else {
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (row.exists && first + i < tensor.width)
        words.values[i / 2] |= u32{from[(first + i) * tensor.strides.channel]} << i % 2 * 16;
    }
  }
  return words;
}

/// A thread's share of kChannels channels of a row. kLanes lanes take turns at eight neighbours each. With 8
/// lanes a request is a whole line, which spares L2.
template <class Config, int kChannels, int kLanes = kChannels % 64 == 0 ? 8 : 4>
class RowShare {
 public:
  static constexpr int kSlots = kChannels / kLanes;
  /// A warp takes this many rows at a time, and so 16 in kTurns turns.
  static constexpr int kRowsInTurn = ptx::kWarpSize / kLanes;
  static constexpr int kTurns = kWarpRows / kRowsInTurn;

  FOVEAL_DEVICE static TileRow row(const NumberedTile& tile, rules::Span span, int turn) {
    const int row = tile.first_row + turn * kRowsInTurn + ptx::lane() / kLanes;
    return {tile.sequence, tile.head, span.start + row, row < span.length};
  }

  FOVEAL_DEVICE static bool is_first_in_row() { return ptx::lane() % kLanes == 0; }

  /// Joins the values of a row's lanes.
  template <class Join>
  FOVEAL_DEVICE static float across_row(float value, Join join) {
    FOVEAL_UNROLL
    for (int bit = 1; bit < kLanes; bit *= 2) value = join(value, ptx::exchange(value, bit));
    return value;
  }

  /// Sums the values of the lanes that have the same channels.
  FOVEAL_DEVICE static float sum_of_rows(float value) {
    FOVEAL_UNROLL
    for (int bit = kLanes; bit < ptx::kWarpSize; bit *= 2) value += ptx::exchange(value, bit);
    return value;
  }

  /// This thread's shares of the warp's 16 rows. All loads start before any is used.
  FOVEAL_DEVICE static void load_strip(RowShare (&shares)[kTurns], const Rows& tensor,
                                       const NumberedTile& tile, rules::Span span, int first_channel = 0) {
    FOVEAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      shares[turn].first_ = first_channel;
      FOVEAL_UNROLL
      for (int slot = 0; slot < kSlots; slot += 8)
        shares[turn].pieces_[slot / 8] =
            load_eight<Config>(tensor, row(tile, span, turn), first_channel + channel_of(slot));
    }
  }

  FOVEAL_DEVICE float operator[](int slot) const {
    return ptx::element_of<typename Config::Element>(pieces_[slot / 8], slot % 8);
  }

  FOVEAL_DEVICE static int channel_of(int slot) {
    return (slot / 8 * kLanes + ptx::lane() % kLanes) * 8 + slot % 8;
  }

  /// This thread's eight of the channels' means, from `slot` on.
  FOVEAL_DEVICE static Vector<float, 8> eight_of(const float* means, int slot) {
    return *reinterpret_cast<const Vector<float, 8>*>(means + channel_of(slot));
  }

  /// Among those that are finite.
  [[nodiscard]] FOVEAL_DEVICE float largest_magnitude(float largest = 0) const {
    FOVEAL_UNROLL
    for (int slot = 0; slot < kSlots; ++slot)
      largest = ptx::max(largest, ptx::abs(rules::finite_or_nan((*this)[slot])));
    return largest;
  }

  /// Stores the e4m3 of eight slots from `slot` on.
  FOVEAL_DEVICE void store(const Rows& tensor, const TileRow& row, int slot, Vector<u32, 2> bytes) const {
    auto* to = row.in<unsigned char>(tensor);
    const int first = first_ + channel_of(slot);
    if constexpr (Config::kVectors) {
      if (row.exists && first < tensor.width) *reinterpret_cast<Vector<u32, 2>*>(to + first) = bytes;
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (row.exists && first + i < tensor.width)
          to[(first + i) * tensor.strides.channel] = bytes.values[i / 4] >> i % 4 * 8;
      }
    }
  }

 private:
  int first_;
  FourWords pieces_[kSlots / 8];
};

}  // namespace foveal::quantising
