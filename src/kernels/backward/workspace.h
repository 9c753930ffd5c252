// What the kernels of a backward pass hand to each other: one record for each head of each query tile.
#pragma once

#include "kernels/scores/attention.h"
#include "kernels/scores/bias_sums.h"
#include "kernels/tiles/tile_numbers.h"

namespace foveal {

/// What the backward needs to know of a query: P = exp2((S - row_max) * log2(e) - scaled_lse), and
/// dS = P * (dP - delta).
struct OneQueryTerms {
  /// (LSE - row_max) * log2(e). It is +inf for padding and for empty rows, whose P is then 0.
  float scaled_lse;
  /// dO . O - dLSE
  float delta;
  /// 0 unless it is huge; see kHugeScore.
  float row_max;
};

/// Those of a tile of queries.
template <int kQueries>
struct alignas(16) QueryTerms {
  static_assert(kQueries <= 128, "any_huge reads eight strips");

  float scaled_lse[kQueries];
  float delta[kQueries];
  float row_max[kQueries];
  /// A byte for each strip of 16 queries, since different warps may write them, and then zeros. It is 0
  /// unless the strip has a huge row max.
  u32 huge_strips[4];

  [[nodiscard]] FOVEAL_PORTABLE bool any_huge() const {
    return (huge_strips[0] | (kQueries > 64 ? huge_strips[1] : 0)) != 0;
  }

  FOVEAL_PORTABLE void set_any_huge(bool huge) {
    for (u32& word : huge_strips) word = 0;
    huge_strips[0] = huge ? 1 : 0;
  }

  [[nodiscard]] FOVEAL_PORTABLE OneQueryTerms of(int query) const {
    return {scaled_lse[position(query)], delta[position(query)], row_max[position(query)]};
  }

  FOVEAL_PORTABLE void set(int query, const OneQueryTerms& terms) {
    scaled_lse[position(query)] = terms.scaled_lse;
    delta[position(query)] = terms.delta;
    row_max[position(query)] = terms.row_max;
  }

  /// Queries are permuted so that the four of every 16 that one thread holds as columns are adjacent.
  FOVEAL_PORTABLE static constexpr int position(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

FOVEAL_PORTABLE constexpr i64 query_terms_bytes(int tile_queries) { return 3LL * tile_queries * 4 + 16; }

/// dQ is summed over key tiles in fp32, as two 64x64 blocks for each query tile: side by side if the tile has
/// 64 queries, and one above the other if it has 128. Each warp's 16 rows are kept in register order.
struct GradQSums {
  static constexpr int kColumns = 64;
  static constexpr int kWarps = 8;

  struct alignas(16) WarpRows {
    float values[kColumns / 8][32][4];
  };

  WarpRows warps[kWarps];

  /// A wider head has tiles of 64 queries, and one GradQSums for every 128 channels.
  static constexpr int kChannels = 2 * kColumns;
  FOVEAL_PORTABLE static constexpr int in_record(int head_size) { return ceil_div(head_size, kChannels); }

  FOVEAL_PORTABLE static constexpr int first_row(int tile_queries, int block) {
    return block * (tile_queries - 64);
  }
  FOVEAL_PORTABLE static constexpr int first_column(int tile_queries, int block) {
    return block * (128 - tile_queries);
  }

  /// Which of `warps` holds an element.
  FOVEAL_PORTABLE static constexpr int warp_at(int row, int column) {
    return row / 16 + column / kColumns * 4;
  }
};

/// Where a dK/dV kernel stores.
struct KeyGradients {
  Rows k{};
  Rows v{};
  /// Where the parts of a split tile leave their fp32 sums; a part's number stands for the head.
  Rows partial_k{};
  Rows partial_v{};
};

/// What the queries' terms are made from. Either `stats` or `lse` is given.
struct TermSources {
  Rows out{};
  Rows residual{};
  Rows grad_out{};
  Rows lse{};
  Rows stats{};
  Rows grad_lse{};
};

/// One query's dLSE, which is 0 if the tensor is not given.
FOVEAL_PORTABLE float grad_lse_of(const Rows& grad_lse, const rules::Sequence& sequence, int head,
                                  int query) {
  return grad_lse.data == nullptr ? 0 : *grad_lse.row<float>(sequence, head, sequence.queries.start + query);
}

/// Lets the kernel that adds up dQ preprocess and postprocess most records itself; see
/// families/sm90/fused_passes.cuh. A group is one key head of one sequence.
struct FusedPassState {
  struct Group {
    int preprocessed_records;
    int finished_warps;
  };

  /// Null if the passes are not fused.
  Group* groups = nullptr;
  /// How many records' tasks have been claimed.
  int* claimed = nullptr;
  /// For each record, whether its dQ is in the result.
  int* postprocessed = nullptr;
  /// The first groups are needed at once, so the preprocess kernel does them.
  int preprocessed_groups = 0;

  [[nodiscard]] FOVEAL_PORTABLE static int group(int key_heads, int batch, int key_head) {
    return batch * key_heads + key_head;
  }
};

/// Sums along one query's keys; see row_sums.cuh. P is before dropout.
struct alignas(16) OneRowSums {
  float p = 0;
  float grad_s = 0;
  /// The same with each term times the score function's derivative.
  float sloped_p = 0;
  float sloped_grad_s = 0;
};

struct BackwardWorkspace {
  void* terms = nullptr;
  /// Null unless the dK/dV kernel computes dQ too.
  GradQSums* grad_q_sums = nullptr;
  BiasSums bias_sums[2] = {};
  /// One for each query of each record, or null; see row_sums.cuh.
  float* row_sums = nullptr;
  /// One for each row of each part of the dQ kernel's split tiles.
  OneRowSums* partial_row_sums = nullptr;
  FusedPassState fused_passes{};
  CapturedSums captured_sums{};

  /// The number of the record of the tile that holds a query.
  template <int kQueries>
  [[nodiscard]] FOVEAL_PORTABLE static int record(const Attention& attention, const rules::Sequence& sequence,
                                                  int head, int query) {
    const i64 first =
        TileNumbers{kQueries}.first(attention.sequences.queries, sequence.batch, sequence.queries.start);
    return (static_cast<int>(first) + query / kQueries) * attention.query_heads + head;
  }

  template <int kQueries>
  [[nodiscard]] FOVEAL_PORTABLE QueryTerms<kQueries>& query_terms(int record) const {
    static_assert(sizeof(QueryTerms<kQueries>) == query_terms_bytes(kQueries));
    return static_cast<QueryTerms<kQueries>*>(terms)[record];
  }

  template <int kQueries>
  [[nodiscard]] FOVEAL_PORTABLE float& delta(const Attention& attention, const rules::Sequence& sequence,
                                             int head, int query) const {
    return query_terms<kQueries>(record<kQueries>(attention, sequence, head, query))
        .delta[QueryTerms<kQueries>::position(query % kQueries)];
  }

  template <int kQueries>
  [[nodiscard]] FOVEAL_PORTABLE float& row_sum(const Attention& attention, const rules::Sequence& sequence,
                                               int head, int query) const {
    return row_sums[i64{record<kQueries>(attention, sequence, head, query)} * kQueries + query % kQueries];
  }
};

}  // namespace foveal
