// The two products of one warp's 16 rows, for each type of cache.
//
//   dot(q, first_row, k, first_key)    S = Q K^T, for kKeys keys
//   add_values(out, p, v, first_key)   O += P V
//   channel_of(slot)                   the channel that an element of `out` stands for
#pragma once

#include "kernels/tiles/warp_product.cuh"

namespace foveal::decode {

/// 16-bit keys and values go to the tensor cores as they are.
template <class Element, class Cached, int kKeys>
struct Products {
  template <int kRows, int kTileKeys, int kDepth>
  FOVEAL_DEVICE static Accumulator<kKeys> dot(const SharedTile<Element, kRows, kDepth>& q, int first_row,
                                              const SharedTile<Cached, kTileKeys, kDepth>& k, int first_key) {
    Accumulator<kKeys> dots{};
    FOVEAL_UNROLL
    for (int block = 0; block < kDepth / 16; ++block) {
      u32 queries[4];
      ptx::load_matrices(queries, q.lane_address(first_row, block));
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        u32 keys[4];
        ptx::load_matrices(keys, k.lane_address_across(first_key + key, block));
        ptx::mma<Element>(dots.group(key), queries, keys[0], keys[1]);
        ptx::mma<Element>(dots.group(key + 8), queries, keys[2], keys[3]);
      }
    }
    return dots;
  }

  template <int kTileKeys, int kWidth>
  FOVEAL_DEVICE static void add_values(Accumulator<kWidth>& out, const Accumulator<kKeys>& p,
                                       const SharedTile<Cached, kTileKeys, kWidth>& v, int first_key) {
    const Operand<Element, kKeys> strips[1] = {to_operand<Element>(p)};
    add_product_with_columns(&out, strips, v, first_key, 0);
  }

  FOVEAL_DEVICE static int channel_of(int slot) { return column_of(slot); }
};

/// Bytes are widened in registers. The matrix loads move pairs of them, so a lane ends up with four adjacent
/// channels out of every 16, where a product expects two and two. It is cheaper to let the channels stay in
/// that order: queries are read to match, and `channel_of` sorts out the result.
template <class Element, Fp8 Cached, int kKeys>
struct Products<Element, Cached, kKeys> {
  template <int kRows, int kTileKeys, int kDepth>
  FOVEAL_DEVICE static Accumulator<kKeys> dot(const SharedTile<Element, kRows, kDepth>& q, int first_row,
                                              const SharedTile<Cached, kTileKeys, kDepth>& k, int first_key) {
    Accumulator<kKeys> dots{};
    FOVEAL_UNROLL
    for (int block = 0; block < kDepth / 32; ++block) {
      u32 queries[2][4];
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto four = q.template at<Vector<u32, 2>>(first_row + row_in_warp() + i % 2 * 8,
                                                        32 * block + i / 2 * 16 + 4 * lane_in_quad());
        queries[i / 2][i % 2] = four.values[0];
        queries[i / 2][i % 2 + 2] = four.values[1];
      }
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        u32 bytes[4];
        ptx::load_matrices(bytes, k.lane_address(first_key + key, block));
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          ptx::mma<Element>(dots.group(key + i % 2 * 8), queries[i / 2],
                            ptx::widen_pair<Element, Cached>(bytes[i], 0),
                            ptx::widen_pair<Element, Cached>(bytes[i], 1));
        }
      }
    }
    return dots;
  }

  /// In fp16 whatever the queries are: it holds P and V alike, and takes one instruction to reach.
  template <int kTileKeys, int kWidth>
  FOVEAL_DEVICE static void add_values(Accumulator<kWidth>& out, const Accumulator<kKeys>& p,
                                       const SharedTile<Cached, kTileKeys, kWidth>& v, int first_key) {
    add_widened<f16>(out, p, v, first_key, [](u32 pair, int /*key*/) { return pair; });
  }

  /// With a scale for each key, V may lie outside fp16's range.
  template <int kTileKeys, int kWidth>
  FOVEAL_DEVICE static void add_values(Accumulator<kWidth>& out, const Accumulator<kKeys>& p,
                                       const SharedTile<Cached, kTileKeys, kWidth>& v, int first_key,
                                       const float* scales) {
    add_widened<Element>(out, p, v, first_key, [&](u32 pair, int key) {
      return ptx::pack<Element>(ptx::unpack<f16>(pair, 0) * scales[key],
                                ptx::unpack<f16>(pair, 1) * scales[key + 1]);
    });
  }

  /// convert(pair, key) turns the fp16 values of two keys, from that row of the tile on, into the type Wide.
  template <class Wide, int kTileKeys, int kWidth, class Convert>
  FOVEAL_DEVICE static void add_widened(Accumulator<kWidth>& out, const Accumulator<kKeys>& p,
                                        const SharedTile<Cached, kTileKeys, kWidth>& v, int first_key,
                                        Convert convert) {
    const auto operand = to_operand<Wide>(p);
    FOVEAL_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      const int own_key = first_key + key + column_of(0);
      FOVEAL_UNROLL
      for (int block = 0; block < kWidth / 32; ++block) {
        u32 bytes[4];
        ptx::load_transposed_matrices(bytes, v.lane_address(first_key + key, block));
        // From two channels of two keys to two keys of two channels.
        FOVEAL_UNROLL
        for (u32& word : bytes) word = ptx::pick_bytes(word, 0, 0x3120);
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          ptx::mma<Wide>(out.group(32 * block + 8 * i), operand.blocks[key / 16],
                         convert(ptx::widen_pair<f16, Cached>(bytes[i & 2], i % 2), own_key),
                         convert(ptx::widen_pair<f16, Cached>(bytes[(i & 2) + 1], i % 2), own_key + 8));
        }
      }
    }
  }

  FOVEAL_DEVICE static int channel_of(int slot) {
    return slot / 4 * 16 + 4 * lane_in_quad() + slot % 2 * 2 + slot / 2 % 2;
  }
};

/// The tensor cores would round fp32, so each thread works out its own elements.
template <int kKeys>
struct Products<float, float, kKeys> {
  template <int kRows, int kTileKeys, int kDepth>
  FOVEAL_DEVICE static Accumulator<kKeys> dot(const SharedTile<float, kRows, kDepth>& q, int first_row,
                                              const SharedTile<float, kTileKeys, kDepth>& k, int first_key) {
    using Four = Vector<float, 4>;
    Accumulator<kKeys> dots{};
#pragma unroll 4
    for (int channel = 0; channel < kDepth; channel += 4) {
      dots.for_each([&](float& sum, int half, int slot) {
        const Four query = q.template at<Four>(first_row + row_in_warp() + 8 * half, channel);
        const Four key = k.template at<Four>(first_key + column_of(slot), channel);
        // Summing in fours first keeps the rounding error of a long chain down.
        sum += query.values[0] * key.values[0] + query.values[1] * key.values[1] +
               query.values[2] * key.values[2] + query.values[3] * key.values[3];
      });
    }
    return dots;
  }

  template <int kTileKeys, int kWidth>
  FOVEAL_DEVICE static void add_values(Accumulator<kWidth>& out, const Accumulator<kKeys>& p,
                                       const SharedTile<float, kTileKeys, kWidth>& v, int first_key) {
    FOVEAL_NO_UNROLL
    for (int neighbour = 0; neighbour < 4; ++neighbour) {
      FOVEAL_UNROLL
      for (int key_slot = 0; key_slot < Accumulator<kKeys>::kSlots; ++key_slot) {
        const int key = first_key + key_slot / 2 * 8 + 2 * (lane_in_quad() ^ neighbour) + key_slot % 2;
        const float own_p[2] = {ptx::exchange(p(0, key_slot), neighbour),
                                ptx::exchange(p(1, key_slot), neighbour)};
        out.for_each([&](float& sum, int half, int slot) {
          sum += own_p[half] * v.template at<Vector<float, 2>>(key, column_of(slot / 2 * 2)).values[slot % 2];
        });
      }
    }
  }

  FOVEAL_DEVICE static int channel_of(int slot) { return column_of(slot); }
};

}  // namespace foveal::decode
