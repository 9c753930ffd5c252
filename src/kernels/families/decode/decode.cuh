// Split-KV attention (flash-decoding) for few queries and many keys, where only the speed of memory matters.
// A block streams one key head's part of the cache through a ring of shared tiles. Its warps take 16 rows
// each; if there are not rows enough for all, they divide each tile's keys as well, and add up their sums at
// the end.
#pragma once

#include "kernels/families/decode/config.cuh"
#include "kernels/families/decode/page_lookup.cuh"
#include "kernels/families/decode/products.cuh"
#include "kernels/families/decode/row_sums.cuh"
#include "kernels/families/decode/staged_columns.cuh"
#include "kernels/families/decode/stream_k.cuh"
#include "kernels/schedule/index_faults.cuh"
#include "kernels/scores/key_scales.cuh"
#include "kernels/scores/row_rules.cuh"
#include "kernels/softmax/online_softmax.cuh"
#include "kernels/tiles/copy_ring.cuh"
#include "kernels/tiles/gather.cuh"
#include "kernels/tiles/if_present.h"

namespace foveal::decode {

template <DecodeConfig Config>
class Decode {
 public:
  using Params = decode::Params;

  FOVEAL_DEVICE static void run(const Params& params) {
    static_assert(sizeof(Memory) <= Config::kSharedBytes);
    extern __shared__ __align__(1024) unsigned char bytes[];
    Memory& memory = *reinterpret_cast<Memory*>(bytes);
    ptx::follow_previous_kernel();

    const int worker = ptx::block_index() / params.split_kv.heads;
    const int head = ptx::block_index() % params.split_kv.heads;
    for_each_split<Config, false>(params, worker, memory.line,
                                  [&](const rules::Sequence& sequence, const KvSplit<Config>& split) {
                                    Decode(params, memory, sequence, split, head).compute();
                                  });
    if (params.state != nullptr && ptx::block_index() == 0) note_overlap(params);
  }

 private:
  using Element = typename Config::Element;
  using Cached = typename Config::Cached;
  using Out = Accumulator<Config::kValueSize>;
  using Groups = ChannelGroups<Config>;

  static constexpr int kThreads = Config::kWarps * ptx::kWarpSize;
  /// The warps that share 16 rows, and the keys that each takes out of a tile.
  static constexpr int kKeyWarps = Config::kWarps * kWarpRows / Config::kTileRows;
  static constexpr int kWarpKeys = Config::kTileKeys / kKeyWarps;
  /// The keys of a step that each warp copies.
  static constexpr int kCopiedKeys = Config::kTileKeys / Config::kWarps;

  /// Scattered pages take longer to arrive. But fp8 waits for its arithmetic, and short splits for their
  /// start.
  static constexpr Refill kRefill = Config::kPaged && !Config::kQuantised && !Config::kByOwnLength
                                        ? Refill::before_wait
                                        : Refill::after_wait;

  static constexpr Features kMasksByElement =
      Config::kStagesColumns ? Config::kMasks - (Features::column_mask | Features::query_ranks)
                             : Config::kMasks;

  using Multiply = Products<Element, Cached, kWarpKeys>;
  using Softmax =
      OnlineSoftmax<Either<Config::kQuantised && !Config::kTokenScales, f16, Element>, Config::kLargestScore>;

  struct Tiles {
    SharedTile<Element, Config::kTileRows, Config::kHeadSize> q;
    SharedTile<Cached, Config::kTileKeys, Config::kHeadSize> k[Config::kStages];
    SharedTile<Cached, Config::kTileKeys, Config::kValueSize> v[Config::kStages];
  };

  struct WarpSums {
    alignas(16) float values[kKeyWarps][Config::kTileRows][Config::kValueSize + kTradedRowPadding];
    PartStats stats[kKeyWarps][Config::kTileRows];
  };

  struct Scales {
    KeyScales<Config::kTileKeys> k[Config::kStages], v[Config::kStages];
  };

  struct Memory {
    union {
      Tiles tiles;
      WarpSums sums;
    };
    LineScratch<typename Config::Position, Config::kWarps> line;
    IfPresent<Config::kStagesColumns, StagedColumns<Config>> columns;
    IfPresent<Config::kTokenScales, Scales> scales;
  };

  FOVEAL_DEVICE Decode(const Params& params, Memory& memory, const rules::Sequence& sequence,
                       const KvSplit<Config>& split, int head)
      : params_(params), memory_(memory), sequence_(sequence), split_(split), head_(head) {}

  FOVEAL_DEVICE void compute() {
    const bool any_keys = split_.keys.size() > 0;
    if (any_keys) start_loads();
    const SplitSlots slots = split_.splits.slots();
    const rules::Sequences& sequences = params_.attention.sequences;
    faulty_ |= sequences.keys.is_out_of_range(sequence_.batch, sequences.batch_size);
    if (any_keys) attend();
    const Groups groups(params_.split_kv, sequence_, split_.first_row);
    FOVEAL_NO_UNROLL
    for (int group = ptx::thread_index(); group < groups.count; group += kThreads) {
      const int row = Groups::row(group);
      const int channel = Groups::channel(group);
      if (channel < params_.results.out.width)
        store(any_keys ? sum_warps(row, channel) : PartSum{}, slots, row, channel);
    }
    if (any_keys) __syncthreads();
  }

  /// The queries are likelier to be in L2, so the keys go first.
  FOVEAL_DEVICE void start_loads() {
    if constexpr (Config::kPaged) look_up(key_of(0));
    start_copy_ring<Config::kStages>(split_.steps(), [&](int step, int stage) {
      load_step(step, stage);
      if (step == 0) load_queries();
    });
  }

  /// Leaves each warp's sums in shared memory.
  FOVEAL_DEVICE void attend() {
    const Attention& attention = params_.attention;
    const int warp_row = warp_ / kKeyWarps * kWarpRows;
    const int warp_key = warp_ % kKeyWarps * kWarpKeys;
    const bool has_rows = exists(warp_row);
    const RowRules<Config> rules[2] = {
        {attention, sequence_, place_of(warp_row + row_in_warp()), split_.keys},
        {attention, sequence_, place_of(warp_row + row_in_warp() + 8), split_.keys}};
    const int ranks[2] = {rank_of(warp_row + row_in_warp()), rank_of(warp_row + row_in_warp() + 8)};
    Softmax softmax(logit_unit<Config>(attention));
    Out out{};
    Carry<Config::kValueSize> carry;
    LocalPieces<1> carried_sums;
    const auto load = [&](int step, int stage) { load_step(step, stage); };
    run_copy_ring<Config::kStages, kRefill>(split_.steps(), load, [&](int step, int stage) {
      if (!has_rows) return;
      const int first_key = split_.first_key() + step * Config::kTileKeys + warp_key;
      // S = Q K^T
      auto scores = Multiply::dot(memory_.tiles.q, warp_row, memory_.tiles.k[stage], warp_key);
      if constexpr (Config::kTokenScales) memory_.scales.k[stage].apply(scores, warp_key);
      scores.for_each([&](float& score, int half, int slot) {
        score = rules[half].template logit<kMasksByElement>(score, first_key + column_of(slot));
      });
      if constexpr (Config::kStagesColumns) memory_.columns.hide(scores, ranks, stage, warp_key);
      softmax.step(scores);                // P = exp(S - m)
      if (step > 0) softmax.rescale(out);  // O *= exp(m_before - m)
      if constexpr (Config::kDropout)
        rules[0].drop(scores, 0, first_key), rules[1].drop(scores, 1, first_key);
      if constexpr (Config::kTokenScales) {
        Multiply::add_values(out, scores, memory_.tiles.v[stage], warp_key, memory_.scales.v[stage].values);
      } else {
        Multiply::add_values(out, scores, memory_.tiles.v[stage], warp_key);  // O += P V
      }
      const Progress<kWarpKeys, Softmax::kChunkKeys> progress{split_.steps(), split_.steps() - 1 - step};
      softmax.carry_over(carry, carried_sums, out, progress);
    });
    leave_sums(softmax, out, warp_row + row_in_warp());
    faulty_ = __syncthreads_or(static_cast<int>(faulty_)) != 0;
  }

  [[nodiscard]] FOVEAL_DEVICE bool exists(int row) const {
    return split_.first_row + row < sequence_.queries.length * params_.split_kv.group_size;
  }

  [[nodiscard]] FOVEAL_DEVICE RowPlace place_of(int row) const {
    return place_of_row(params_.split_kv, head_, split_.first_row + row);
  }

  [[nodiscard]] FOVEAL_DEVICE int rank_of(int row) const {
    const int query = place_of(row).query;
    const bool ranked = has_any(Config::kMasks, Features::query_ranks);
    return ranked ? params_.attention.mask.columns.ranks.of(sequence_.batch, query) : query;
  }

  FOVEAL_DEVICE void load_queries() const {
    constexpr int kCount = Config::kTileRows / Config::kWarps;
    const RowPlace place = place_of(warp_ * kCount + ptx::lane() % kCount);
    gather_rows<kCount, 16, ptx::Reuse::none>(memory_.tiles.q, warp_ * kCount,
                                              place.in<Element>(params_.q, sequence_), params_.q.width);
  }

  /// The one that this lane finds for its warp.
  [[nodiscard]] FOVEAL_DEVICE int key_of(int step) const {
    return split_.first_key() + step * Config::kTileKeys + warp_ * kCopiedKeys + ptx::lane() % kCopiedKeys;
  }

  FOVEAL_DEVICE void look_up(int key) {
    lookup_.begin(params_.attention, sequence_, key, split_.keys.contains(key));
  }

  /// Steps must come in order.
  FOVEAL_DEVICE KeyPlace<Config::kPaged> find(int key, bool in_use) {
    if constexpr (Config::kPaged) {
      const KeyPlace<true> place = lookup_.finish(params_.attention, in_use);
      look_up(key + Config::kTileKeys);
      return place;
    } else {
      return {params_.attention, sequence_, key, in_use};
    }
  }

  /// Keys outside the split may hold NaN, so they arrive as zeros.
  FOVEAL_DEVICE void load_step(int step, int stage) {
    const int key = key_of(step);
    const bool in_use = split_.keys.contains(key);
    const KeyPlace<Config::kPaged> place = find(key, in_use);
    if constexpr (Config::kPaged) faulty_ |= in_use && !place.exists();
    if constexpr (Config::kStagesColumns) {
      memory_.columns.load(params_.attention, sequence_, head_ * params_.split_kv.group_size, key, in_use,
                           stage, warp_ * kCopiedKeys + ptx::lane());
    }
    const auto gather = [&](auto& tile, const Rows& tensor) {
      const Cached* source = place.template in<Cached>(tensor, sequence_, head_);
      if constexpr (Config::kPieceBytes == 0) {
        gather_elements<kCopiedKeys>(tile, warp_ * kCopiedKeys, source, tensor);
      } else {
        gather_rows<kCopiedKeys, Config::kPieceBytes, ptx::Reuse::none>(tile, warp_ * kCopiedKeys, source,
                                                                        tensor.width);
      }
    };
    gather(memory_.tiles.k[stage], params_.k);
    gather(memory_.tiles.v[stage], params_.v);
    if constexpr (Config::kTokenScales) {
      if (ptx::lane() >= kCopiedKeys) return;
      memory_.scales.k[stage].load(warp_ * kCopiedKeys + ptx::lane(), params_.k_scales, place, sequence_,
                                   head_);
      memory_.scales.v[stage].load(warp_ * kCopiedKeys + ptx::lane(), params_.v_scales, place, sequence_,
                                   head_);
    }
  }

  FOVEAL_DEVICE void leave_sums(const Softmax& softmax, const Out& out, int upper_row) const {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = upper_row + 8 * half;
      const PartStats stats = softmax.stats(half);
      const float gain = softmax.rounding_gain(half, stats.sum);
      if (!exists(row)) continue;
      if (lane_in_quad() == 0) memory_.sums.stats[warp_ % kKeyWarps][row] = stats;
      float* values = memory_.sums.values[warp_ % kKeyWarps][row];
      FOVEAL_UNROLL
      for (int slot = 0; slot < Out::kSlots; ++slot)
        values[Multiply::channel_of(slot)] = out(half, slot) * gain;
    }
  }

  [[nodiscard]] FOVEAL_DEVICE PartSum sum_warps(int row, int channel) const {
    PartSum parts[kKeyWarps];
    FOVEAL_UNROLL
    for (int i = 0; i < kKeyWarps; ++i) {
      parts[i] = {memory_.sums.stats[i][row],
                  *reinterpret_cast<Channels*>(&memory_.sums.values[i][row][channel])};
    }
    PartSum total;
    total.add(parts);
    return total;
  }

  FOVEAL_DEVICE void store(PartSum sum, const SplitSlots& slots, int row, int channel) const {
    if (faulty_) sum.stats.sum = ptx::not_a_number();
    if (slots.parts < 2) {
      epilogue_of<Config>(params_, sequence_, place_of(row), channel).store(sum);
      return;
    }
    const Partials& partials = params_.partials;
    const int index = partials.index(params_.split_kv, slots.slot(slots.part), head_, row);
    partial_channels<Config>(partials, index, channel) = sum.channels;
    if (channel == 0) partials.stats[index] = sum.stats;
  }

  FOVEAL_DEVICE static void note_overlap(const Params& params) {
    const int overlapping = any_overlap(params.attention.sequences, false, kThreads);
    if (ptx::thread_index() == 0) params.state->overlapping = overlapping;
  }

  const Params& params_;
  Memory& memory_;
  const rules::Sequence& sequence_;
  const KvSplit<Config>& split_;
  int head_;
  int warp_ = ptx::warp_index();
  PageLookup lookup_;
  /// Whether the keys' index values or pages are at fault, which spoils the results.
  bool faulty_ = false;
};

}  // namespace foveal::decode
