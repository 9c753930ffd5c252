// What the kernels of a backward pass hand to each other: one record for each head of each query tile.
#pragma once

#include "kernels/params.h"

namespace foveal {

/// A probability is exp2((score - reference) * log2(e) - shift). The reference is folded into the shift, and
/// so is 0, unless it is huge. Padding and empty rows have shift +inf.
struct OneQueryTerms {
  float shift;
  /// The probability-weighted mean of the probabilities' gradient, which equals dO . O, less the LSE's
  /// gradient.
  float mean;
  float reference;
};

/// Those of a tile of queries.
template <int kQueries>
struct alignas(16) QueryTerms {
  static_assert(kQueries <= 128, "any_huge reads eight strips");

  float shift[kQueries];
  float mean[kQueries];
  float reference[kQueries];
  /// A byte for each strip of 16 queries, since different warps may write them, and then zeros. It is 0
  /// unless the strip has a reference that is not.
  u32 huge_strips[4];

  [[nodiscard]] FOVEAL_PORTABLE bool any_huge() const {
    return (huge_strips[0] | (kQueries > 64 ? huge_strips[1] : 0)) != 0;
  }

  FOVEAL_PORTABLE void set_any_huge(bool huge) {
    for (u32& word : huge_strips) word = 0;
    huge_strips[0] = huge ? 1 : 0;
  }

  FOVEAL_PORTABLE void set(int query, const OneQueryTerms& terms) {
    shift[position(query)] = terms.shift;
    mean[position(query)] = terms.mean;
    reference[position(query)] = terms.reference;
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

/// The fp32 sums of one bias's gradient, [outer, inner, heads, queries or 1, keys]. Along an axis that the
/// bias is broadcast over there may be several partial sums, which coordinates share by their remainder.
struct BiasSums {
  float* data = nullptr;
  rules::GridShape shape{};
  /// How many adjacent query heads count as one.
  int heads_together = 1;

  [[nodiscard]] FOVEAL_PORTABLE float* head(const rules::Sequence& sequence, int head_index) const {
    const int entry = sequence.outer % shape.outer * shape.inner + sequence.inner % shape.inner;
    const i64 plane = i64{entry} * shape.heads + head_index / heads_together % shape.heads;
    return data + plane * shape.queries * shape.keys;
  }
};

/// Where a block that owns keys stores.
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

/// Lets the kernel that adds up dQ prepare and deliver most records itself; see sm90/chores.cuh. A group is
/// one key head of one sequence.
struct ChoreBoard {
  struct Group {
    int prepared_records;
    int finished_warps;
  };

  /// Null if there are no chores.
  Group* groups = nullptr;
  /// How many chores have been claimed.
  int* claimed = nullptr;
  /// For each record, whether its dQ is in the result.
  int* delivered = nullptr;
  /// The first groups are needed at once, so the pre-pass prepares them.
  int prepared_groups = 0;

  [[nodiscard]] FOVEAL_PORTABLE static int group(int key_heads, int batch, int key_head) {
    return batch * key_heads + key_head;
  }
};

struct BackwardWorkspace {
  void* terms = nullptr;
  /// Null unless the kernel that owns the keys computes dQ too.
  GradQSums* grad_q_sums = nullptr;
  BiasSums bias_sums[2] = {};
  /// One for each query of each record, or null; see row_sums.cuh.
  float* row_sums = nullptr;
  ChoreBoard chores{};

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
  [[nodiscard]] FOVEAL_PORTABLE float& row_sum(const Attention& attention, const rules::Sequence& sequence,
                                               int head, int query) const {
    return row_sums[i64{record<kQueries>(attention, sequence, head, query)} * kQueries + query % kQueries];
  }
};

}  // namespace foveal
