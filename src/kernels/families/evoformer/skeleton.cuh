// What the three Evoformer kernels share: where a block and its warps are, the stream of tiles, and the
// logits.
//
// At these head sizes the products are cheap, and the limits are instruction issue and L2. A pair bias tile
// has twice the bytes of K and V, so a block takes several sequences through each one. A warp has kStrips
// strips of 16 rows, which share its reads of the streamed tiles, in each of kWarpSequences sequences, which
// share its reads of the pair bias.
#pragma once

#include "kernels/backward/probabilities.cuh"
#include "kernels/families/evoformer/params.h"
#include "kernels/schedule/search.cuh"
#include "kernels/scores/packed_biases.cuh"
#include "kernels/tiles/copy_ring.cuh"
#include "kernels/tiles/store.cuh"
#include "kernels/tiles/warp_product.cuh"

namespace foveal::evoformer {

struct Nothing {
  FOVEAL_DEVICE void operator()(int /*step*/) const {}
};

/// `Columns` is what comes with a step's positions: a KeyBias, or the queries' terms.
template <class Config, class Columns>
class Skeleton {
 public:
  using Element = typename Config::Element;
  using Pair = typename Config::PairBias;
  /// A warp takes a step in chunks of this many columns.
  using Scores = Accumulator<Config::kChunkColumns>;
  using Owned = Operand<Element, Config::kWidth>;

  static constexpr int kTileStrips = Config::kTileRows / kWarpRows;

  struct Stage {
    /// Two tensors side by side, which at head size 32 fill one 128-byte row.
    SharedTile<Element, kStepColumns, 2 * Config::kWidth> tiles[Config::kBlockSequences];
    PairSquare<Pair> pairs[Config::kHasPairBias ? kTileStrips : 1][PackedPairs::kSquaresInStrip];
    Columns columns[Config::kBlockSequences];
  };

  struct Chunk {
    const Stage& stage;
    int step;
    int column;
  };

  /// Blocks that read the same streamed rows run together, and so do the heads, whose rows are adjacent.
  FOVEAL_DEVICE explicit Skeleton(const Params& params, int number = ptx::block_index()) : params_(params) {
    Unravel<int> unravel{number};
    first_row_ = Config::kTileRows * unravel(params.tiles);
    head_ = unravel(params.heads);
    reduction_group_ = unravel(params.reduction_groups);
    outer_ = unravel.rest;
    first_inner_ = reduction_group_ * Config::kBlockSequences;
    inner_size_ = params.attention.sequences.inner_size;
    ptx::follow_previous_kernel();
  }

  /// Moves on to the reduction group's next group of sequences, if it has one.
  FOVEAL_DEVICE bool advance() {
    first_inner_ += params_.reduction_groups * Config::kBlockSequences;
    return first_inner_ < inner_size_;
  }

  [[nodiscard]] FOVEAL_DEVICE const Attention& attention() const { return params_.attention; }
  [[nodiscard]] FOVEAL_DEVICE int head() const { return head_; }
  [[nodiscard]] FOVEAL_DEVICE int reduction_group() const { return reduction_group_; }
  [[nodiscard]] FOVEAL_DEVICE int first_strip() const { return first_row_ / kWarpRows + warp_strip(); }
  /// The upper of this thread's two rows in one of its warp's strips.
  [[nodiscard]] FOVEAL_DEVICE int row(int strip) const {
    return (first_strip() + strip) * kWarpRows + row_in_warp();
  }
  /// Where one of this warp's sequences is in a stage.
  [[nodiscard]] FOVEAL_DEVICE int stage_slot(int index) const {
    return warp_ % kWarpsAcross * Config::kWarpSequences + index;
  }
  [[nodiscard]] FOVEAL_DEVICE rules::Sequence sequence(int index) const {
    return sequence_in(stage_slot(index));
  }

  /// Calls visit(sequence index, strip).
  template <class Visit>
  FOVEAL_DEVICE static void for_each_strip(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < Config::kWarpSequences * Config::kStrips; ++i)
      visit(i / Config::kStrips, i % Config::kStrips);
  }

  /// Calls visit(number, pair) for those of this thread's pairs of adjacent channels that exist. They are
  /// numbered like the words of an Operand.
  template <class T, class Visit>
  FOVEAL_DEVICE void for_each_pair(const Rows& tensor, int index, int strip, Visit visit) const {
    const rules::Sequence own = sequence(index);
    const T* upper = tensor.row<T>(own, head_, row(strip)) + column_of(0);
    const T* rows[2] = {upper, upper + 8 * tensor.strides.row};
    FOVEAL_UNROLL
    for (int i = 0; i < Config::kWidth / 4; ++i) {
      if (row(strip) + i % 2 * 8 < owned_span(own).length && i / 2 * 8 < tensor.width)
        visit(i, rows[i % 2] + i / 2 * 8);
    }
  }

  /// Owned rows are read once, straight into registers.
  [[nodiscard]] FOVEAL_DEVICE Owned read_owned(const Rows& tensor, int index, int strip) const {
    Owned operand{};
    for_each_pair<Element>(tensor, index, strip, [&](int i, const Element* pair) {
      operand.blocks[i / 4][i % 4] = *reinterpret_cast<const u32*>(pair);
    });
    return operand;
  }

  FOVEAL_DEVICE void store_owned(const Rows& tensor, int index, int strip,
                                 const Accumulator<Config::kWidth>& tile) const {
    const rules::Sequence own = sequence(index);
    store_rows<typename Config::Result>(tensor, own, owned_span(own), head_, row(strip), tile);
  }

  /// Streams `left` and `right`, and calls use(chunk) for each chunk and end(step) after each step. prepare()
  /// runs while the first copies are under way. A sequence's Columns lie `columns_stride` apart from
  /// find_columns(sequence) on.
  template <class FindColumns, class Prepare, class Use, class End = Nothing>
  FOVEAL_DEVICE void stream(const Rows& left, const Rows& right, FindColumns find_columns, int columns_stride,
                            Prepare prepare, Use use, End end = {}) const {
    static_assert(Config::kStages * sizeof(Stage) <= Config::kSharedBytes);
    extern __shared__ __align__(1024) unsigned char memory[];
    auto* stages = reinterpret_cast<Stage*>(memory);

    const rules::Sequence loaded = sequence_in(ptx::thread_index() / kLoadingThreads);
    RowLoader rows(left, right, loaded, head_, (Config::kOwnsKeys ? loaded.queries : loaded.keys).length);
    const Columns* columns = find_columns(loaded);
    const PackedPairs& packed = params_.pair_bias;
    const auto* pairs =
        packed.strip<Pair>(packed.planes.index({.outer = outer_}, head_), first_row_ / kWarpRows);
    const auto load = [&](int step, int stage) {
      const int own = ptx::thread_index() / kLoadingThreads;
      rows.load_next(stages[stage].tiles[own].address());
      copy<kLoadingThreads>(stages[stage].columns[own], columns + step * columns_stride);
      if constexpr (Config::kHasPairBias)
        copy<kThreads>(stages[stage].pairs, pairs + step * packed.squares_in_step());
    };
    const int length = streamed_length();
    start_copy_ring<Config::kStages>(ceil_div(length, kStepColumns), load);
    prepare();
    const bool has_work =
        first_strip() * kWarpRows < owned_length() && first_inner_ + stage_slot(0) < inner_size_;
    run_copy_ring<Config::kStages>(ceil_div(length, kStepColumns), load, [&](int step, int stage) {
      const int columns_in_use = has_work ? lesser(length - step * kStepColumns, kStepColumns) : 0;
      FOVEAL_NO_UNROLL
      for (int column = 0; column < columns_in_use; column += Config::kChunkColumns)
        use(Chunk{stages[stage], step, column});
      end(step);
    });
  }

  FOVEAL_DEVICE void read_pair_bias(Scores (&bias)[Config::kStrips], const Chunk& chunk) const {
    if constexpr (Config::kHasPairBias) {
      FOVEAL_UNROLL
      for (int strip = 0; strip < Config::kStrips; ++strip)
        bias[strip] =
            read_squares<Config::kChunkColumns>(chunk.stage.pairs[warp_strip() + strip] + chunk.column / 16);
    }
  }

 private:
  static constexpr int kWarpsAcross = Config::kBlockSequences / Config::kWarpSequences;
  static constexpr int kThreads = kTileStrips / Config::kStrips * kWarpsAcross * ptx::kWarpSize;
  /// The threads that load each sequence.
  static constexpr int kLoadingThreads = kThreads / Config::kBlockSequences;

  /// A thread copies the same 16 bytes of every few rows.
  class RowLoader {
   public:
    FOVEAL_DEVICE RowLoader(const Rows& left, const Rows& right, const rules::Sequence& sequence, int head,
                            int length) {
      const Rows& tensor = piece() < kPieces ? left : right;
      const int column = piece() % kPieces * 8;
      source_ = tensor.row<Element>(sequence, head, first_row()) + column;
      stride_ = tensor.strides.row * kRowsApart;
      rows_ = column < tensor.width ? length - first_row() : 0;
    }

    FOVEAL_DEVICE void load_next(u32 tile) {
      if (2 * kPieces < kRowThreads && piece() >= 2 * kPieces) return;
      const u32 offset = Tile::piece_offset(first_row(), piece());
      FOVEAL_UNROLL
      for (int row = 0; row < kStepColumns; row += kRowsApart, source_ += stride_) {
        ptx::copy_piece_or_zeros(tile + (offset ^ row % 8 * 16) + row * Tile::kRowBytes, source_,
                                 row < rows_);
      }
      rows_ -= kStepColumns;
    }

   private:
    using Tile = SharedTile<Element, kStepColumns, 2 * Config::kWidth>;
    static constexpr int kPieces = Config::kWidth / 8;
    static constexpr int kRowThreads = kPieces <= 2 ? 4 : kPieces <= 4 ? 8 : 16;
    static constexpr int kRowsApart = kLoadingThreads / kRowThreads;
    static_assert(kStepColumns % kRowsApart == 0);

    FOVEAL_DEVICE static int piece() { return ptx::thread_index() % kRowThreads; }
    FOVEAL_DEVICE static int first_row() { return ptx::thread_index() % kLoadingThreads / kRowThreads; }

    const Element* source_;
    i64 stride_;
    int rows_;
  };

  template <int kCopiers, class T>
  FOVEAL_DEVICE static void copy(T& destination, const void* source) {
    const u32 own = ptx::thread_index() % kCopiers * 16;
    const char* own_source = static_cast<const char*>(source) + own;
    FOVEAL_UNROLL
    for (u32 first = 0; first < sizeof(T); first += kCopiers * 16) {
      if (first + kCopiers * 16 > sizeof(T) && first + own >= sizeof(T)) break;
      ptx::copy_piece(ptx::shared_address(&destination) + own + first, own_source + first);
    }
  }

  /// A stage_slot past the last sequence has one of length 0, at a valid address.
  [[nodiscard]] FOVEAL_DEVICE rules::Sequence sequence_in(int stage_slot) const {
    const rules::Sequences& sequences = params_.attention.sequences;
    const bool exists = first_inner_ + stage_slot < inner_size_;
    const int inner = exists ? first_inner_ + stage_slot : 0;
    return {.batch = outer_ * inner_size_ + inner,
            .outer = outer_,
            .inner = inner,
            .queries = {0, exists ? sequences.queries.rows : 0},
            .keys = {0, exists ? sequences.keys.rows : 0}};
  }

  FOVEAL_DEVICE static rules::Span owned_span(const rules::Sequence& sequence) {
    return Config::kOwnsKeys ? sequence.keys : sequence.queries;
  }

  [[nodiscard]] FOVEAL_DEVICE int length(bool of_keys) const {
    return (of_keys ? params_.attention.sequences.keys : params_.attention.sequences.queries).rows;
  }
  [[nodiscard]] FOVEAL_DEVICE int owned_length() const { return length(Config::kOwnsKeys); }
  [[nodiscard]] FOVEAL_DEVICE int streamed_length() const { return length(!Config::kOwnsKeys); }

  /// The last warps are those that a short tile leaves idle, which spreads them over the schedulers.
  [[nodiscard]] FOVEAL_DEVICE int warp_strip() const { return warp_ / kWarpsAcross * Config::kStrips; }

  const Params& params_;
  int warp_ = ptx::warp_index();
  int first_row_;
  int head_;
  int reduction_group_;
  int outer_;
  int first_inner_;
  int inner_size_;
};

/// P = exp(S - LSE) in place of the logits. Returns dS = P * (dP - delta). kHuge is Terms::any_huge().
template <bool kHuge, int kColumns, class Terms>
FOVEAL_DEVICE Accumulator<kColumns> differentiate_softmax(Accumulator<kColumns>& logits,
                                                          Accumulator<kColumns> gradient,
                                                          const Terms& terms) {
  if constexpr (kHuge)
    logits.for_each([&](float& logit, int half, int slot) { logit = excess(logit, terms, half, slot); });
  exponentiate(logits, LogitUnit{}, terms);
  gradient.for_each([&](float& value, int half, int slot) {
    value = logits(half, slot) * (value - terms.delta(half, slot));
  });
  return gradient;
}

/// The skeleton of the forward and of the dQ kernel, which own queries and stream K and V.
template <class Config>
struct QuerySkeleton : Skeleton<Config, KeyBias> {
  using Base = Skeleton<Config, KeyBias>;
  using Base::Base;

  template <class... Callbacks>
  FOVEAL_DEVICE void stream_keys(const Params& params, Callbacks... callbacks) const {
    const auto find_bias = [&](const rules::Sequence& sequence) {
      return params.key_bias.plane(sequence, this->head());
    };
    this->stream(params.k, params.v, find_bias, 1, callbacks...);
  }

  /// The logits of one of this warp's sequences.
  FOVEAL_DEVICE void compute_logits(typename Base::Scores (&logits)[Config::kStrips],
                                    const typename Base::Owned (&q)[Config::kStrips],
                                    const typename Base::Chunk& chunk, int index) const {
    typename Base::Scores pair_bias[Config::kStrips];
    this->read_pair_bias(pair_bias, chunk);
    compute_logits(logits, q, pair_bias, chunk, index);
  }

  FOVEAL_DEVICE void compute_logits(typename Base::Scores (&logits)[Config::kStrips],
                                    const typename Base::Owned (&q)[Config::kStrips],
                                    const typename Base::Scores (&pair_bias)[Config::kStrips],
                                    const typename Base::Chunk& chunk, int index) const {
    typename Base::Scores key_bias;
    const float* values = chunk.stage.columns[this->stage_slot(index)].values + chunk.column;
    key_bias.for_each([&](float& value, int /*half*/, int slot) { value = column_value(values, slot); });
    FOVEAL_UNROLL
    for (auto& strip : logits) strip = {};
    add_product_with_rows(logits, q, chunk.stage.tiles[this->stage_slot(index)], chunk.column, 0);
    FOVEAL_UNROLL
    for (int strip = 0; strip < Config::kStrips; ++strip)
      make_logits<Config, Config::kHasPairBias>(logits[strip], this->attention(), pair_bias[strip], key_bias);
  }
};

}  // namespace foveal::evoformer
