// Rounds values, keys and queries to e4m3. A warp takes 16 rows of one head.
#pragma once

#include "kernels/ops/quantise/row_share.cuh"
#include "kernels/ptx/mma.cuh"

namespace foveal::quantising {

FOVEAL_DEVICE u32 to_e4m3(const float (&four)[4]) {
#if __CUDA_ARCH__ >= 890
  return ptx::pack_e4m3(four);
#else
  u32 bytes = 0;
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) bytes |= u32{rules::quantised(rules::kE4M3, four[i], 1)} << 8 * i;
  return bytes;
#endif
}

template <class Share>
FOVEAL_DEVICE void round_to_nearest(const Share& wide, float scale, const Rows& narrow, const TileRow& row) {
  const float factor = ptx::reciprocal(scale);
  const auto scaled = [&](int slot) { return rules::finite_or_nan(wide[slot]) * factor; };
  const auto four = [&](int slot) {
    return to_e4m3({scaled(slot), scaled(slot + 1), scaled(slot + 2), scaled(slot + 3)});
  };
  FOVEAL_UNROLL
  for (int slot = 0; slot < wide.kSlots; slot += 8)
    wide.store(narrow, row, slot, {{four(slot), four(slot + 4)}});
}

template <class Config>
FOVEAL_DEVICE void round_values(const Params& params, const NumberedTile& tile) {
  using Value = RowShare<Config, Config::kValueSize>;
  const float scale = *params.v.scale.row<float>(tile.sequence, tile.head, 0);
  Value values[Value::kTurns];
  Value::load_strip(values, params.v.wide, tile, tile.sequence.keys);
  FOVEAL_UNROLL
  for (int turn = 0; turn < Value::kTurns; ++turn)
    round_to_nearest(values[turn], scale, params.v.narrow, Value::row(tile, tile.sequence.keys, turn));
}

template <class Config>
FOVEAL_DEVICE void round_queries(const Params& params, const NumberedTile& tile) {
  using Query = RowShare<Config, Config::kHeadSize>;
  Query queries[Query::kTurns];
  Query::load_strip(queries, params.q.wide, tile, tile.sequence.queries);
  const i64 key_head = i64{tile.sequence.batch} * params.key_heads + tile.head / params.group_size;
  Vector<float, 8> means[Query::kSlots / 8];
  FOVEAL_UNROLL
  for (int slot = 0; slot < Query::kSlots; slot += 8)
    means[slot / 8] = Query::eight_of(params.means + key_head * Config::kHeadSize, slot);

  FOVEAL_UNROLL
  for (int turn = 0; turn < Query::kTurns; ++turn) {
    const Query& query = queries[turn];
    float shift = 0;
    FOVEAL_UNROLL
    for (int slot = 0; slot < Query::kSlots; ++slot) shift += query[slot] * means[slot / 8].values[slot % 8];
    shift = Query::across_row(shift, ptx::rounded_sum);  // q . mean
    const float scale =
        rules::fitting_scale(rules::kE4M3, Query::across_row(query.largest_magnitude(), ptx::max));
    const TileRow row = Query::row(tile, tile.sequence.queries, turn);
    round_to_nearest(query, scale, params.q.narrow, row);
    if (!row.exists || !Query::is_first_in_row()) continue;
    *row.in<float>(params.q.scale) = scale;
    if (params.centres) *row.in<float>(params.shift) = shift;
  }
}

/// With the feedback of rules/feedback.h. A block of channels is one result of a warp's product.
template <class Config>
class KeyRounder {
 public:
  /// The whole block takes part.
  FOVEAL_DEVICE static void round_keys(const Params& params, const NumberedTile& tile) {
    FOVEAL_NO_UNROLL
    for (int group = 0; group < kGroups; ++group) round_group(params, tile, group);
  }

 private:
  static constexpr int kGroup = Config::kGroup;
  static constexpr int kGroups = Config::kHeadSize / kGroup;
  static constexpr int kPieces = feedback_pieces(kGroup);
  using Key = RowShare<Config, kGroup, 4>;

  struct alignas(32) Staged {
    FeedbackPiece feedback[kPieces];
    float means[kGroup];
  };

  /// Without this copy in shared memory, each block of channels would wait for its part in turn.
  FOVEAL_DEVICE static const Staged& stage(const FeedbackPiece* feedback, const float* means) {
    __shared__ Staged staged;
    const auto copy = [](auto& to, const void* from) {
      FOVEAL_UNROLL
      for (u32 first = 0; first < sizeof(to) / sizeof(FourWords); first += kThreads) {
        if (const u32 i = first + threadIdx.x; i < sizeof(to) / sizeof(FourWords))
          reinterpret_cast<FourWords*>(to)[i] = static_cast<const FourWords*>(from)[i];
      }
    };
    if constexpr (kGroups > 1) __syncthreads();
    copy(staged.feedback, feedback), copy(staged.means, means);
    __syncthreads();
    return staged;
  }

  FOVEAL_DEVICE static void round_group(const Params& params, const NumberedTile& tile, int group) {
    const i64 head = i64{tile.sequence.batch} * params.key_heads + tile.head;
    const float scale = *params.k.scale.row<float>(tile.sequence, tile.head, 0);
    Key keys[2];
    Key::load_strip(keys, params.k.wide, tile, tile.sequence.keys, group * kGroup);
    const i64 matrix = head * kGroups + group;
    const auto& [feedback, means] = stage(params.feedback + matrix * kPieces, params.means + matrix * kGroup);
    const float factor = ptx::reciprocal(scale);

    Operand<bf16, kGroup> errors{};
    FOVEAL_UNROLL
    for (int first = 0; first < kGroup / 4; first += 8) {
      const Vector<float, 8> mean = Key::eight_of(means, first);
      u32 bytes[4];
      FOVEAL_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const auto exact = [&](int half, int i) {
          return (rules::finite_or_nan(keys[half][first + 2 * pair + i]) - mean.values[2 * pair + i]) *
                 factor;
        };
        bytes[pair] = round_block(first / 2 + pair, {exact(0, 0), exact(0, 1), exact(1, 0), exact(1, 1)},
                                  feedback, errors);
      }
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32 of_row = half == 0 ? 0x5410 : 0x7632;
        keys[half].store(
            params.k.narrow, Key::row(tile, tile.sequence.keys, half), first,
            {{ptx::pick_bytes(bytes[0], bytes[1], of_row), ptx::pick_bytes(bytes[2], bytes[3], of_row)}});
      }
    }
  }

  /// k8 = e4m3(k + E F), and then E gains the block's k - k8.
  FOVEAL_DEVICE static u32 round_block(int block, const float (&exact)[4], const FeedbackPiece* feedback,
                                       Operand<bf16, kGroup>& errors) {
    float target[] = {exact[0], exact[1], exact[2], exact[3]};
    FOVEAL_UNROLL
    for (int strip = 0; strip < errors.kBlocks; ++strip) {
      if (2 * strip >= block) continue;
      const FeedbackPiece piece = feedback[(first_strip(block) + strip) * ptx::kWarpSize + ptx::lane()];
      ptx::mma<bf16>(target, errors.blocks[strip], piece.upper, piece.lower);
    }
    const u32 bytes = to_e4m3(target);
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 rounded = ptx::widen_e4m3_pair(bytes, half);
      const auto error = [&](int i) { return exact[2 * half + i] - ptx::unpack<f16>(rounded, i); };
      errors.blocks[block / 2][block % 2 * 2 + half] = ptx::pack<bf16>(error(0), error(1));
    }
    return bytes;
  }
};

template <QuantiseConfig Config>
struct Round {
  using Params = quantising::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    ptx::follow_previous_kernel();
    // The keys and values that were measured last may still be in L2, so they come first.
    const int from_end = 2 * params.key_tiles - 1 - ptx::block_index();
    if (from_end < 0) {
      with_tile(params, params.sequences.queries, kWarpRows, params.query_heads, -1 - from_end,
                [&](const NumberedTile& tile) { round_queries<Config>(params, tile); });
      return;
    }
    with_tile(params, params.sequences.keys, kWarpRows, params.key_heads, from_end / 2,
              [&](const NumberedTile& tile) {
                from_end % 2 == 0 ? KeyRounder<Config>::round_keys(params, tile)
                                  : round_values<Config>(params, tile);
              });
  }
};

}  // namespace foveal::quantising
