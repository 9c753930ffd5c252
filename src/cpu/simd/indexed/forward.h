// The forward pass under key_indices, for some heads of one query. As in decoding, each lane holds a key and
// the rows are heads that share it, so a key is gathered once for all of them.
#pragma once

#include "core/problem.h"
#include "cpu/simd/indexed/named_keys.h"
#include "cpu/simd/indexed/named_scores.h"
#include "cpu/simd/split_merge.h"
#include "cpu/simd/split_sums.h"
#include "cpu/simd/tiles/matrix.h"
#include "cpu/simd/tiles/multiply.h"
#include "cpu/simd/tiles/pack.h"
#include "cpu/tensors/head_rows.h"
#include "cpu/tensors/lookahead.h"
#include "cpu/threads/parallel.h"
#include "cpu/tiling.h"

FOVEAL_SIMD_BEGIN
namespace foveal::cpu::FOVEAL_SIMD_NAME {

struct IndexedForwardScratch {
  HeadTile q;
  /// First dot products, then S, then P.
  HeadTile p;
  /// exp(m_before - m), for the current tile.
  Floats<kIndexedHeads> rescale;
  Floats<kTileKeys> unused_derivatives;
  NamedKeyScratch keys;
  SplitSums::Storage sums;
};

inline void indexed_forward(const core::ForwardProblem& problem, int batch, int query, Interval heads) {
  auto& scratch = thread_scratch<IndexedForwardScratch>();
  const DecodeRows rows(problem.sequences[batch], heads, {query, query + 1});
  const rules::Sequence& sequence = rows.sequence;
  const int key_head = heads.begin / problem.group_size();
  const Matrix q = scratch.q.matrix();
  const Matrix p = scratch.p.matrix();
  for (int head = heads.begin; head < heads.end; ++head)
    load_queries(problem, sequence, head, rows.strip.queries, q.from(rows.first_of(head)));
  apply_cache_scale(problem.k_scale, {batch, key_head}, q, heads.size(), problem.head_size);

  const SplitMerge merge(problem, rows);
  const SplitSums sums(scratch.sums.data(), heads.size(), problem.value_size);
  sums.clear();
  Lookahead idle(problem);
  NamedKeys named(problem, sequence, query, key_head, scratch.keys);
  for (int tile = 0; named.advance(); ++tile) {
    // Splits keep a long sum accurate; see cpu/tiling.h.
    if (tile > 0 && split_of(tile) != split_of(tile - 1)) merge.add(sums), sums.clear();
    // S = Q K^T
    multiply(Upright(q), named.k_columns(),
             {.rows = heads.size(), .depth = problem.head_size, .columns = named.count()}, Assign{p}, idle);
    for (int row = 0; row < heads.size(); ++row) {
      const NamedScores scores(problem, sequence, heads.begin + row, query, named.keys());
      scores.make(p.at(row), scratch.unused_derivatives.data());
      scratch.rescale[row] =
          sums.softmax_step(row, p.at(row), named.count(), 1, named.repeats());  // P = exp(S - m)
      scores.drop(p.at(row));
    }
    // O = exp(m_before - m) * O + P V
    multiply(Upright(p), named.v(),
             {.rows = heads.size(), .depth = named.count(), .columns = problem.value_size},
             RescaleRowsAndAdd{sums.values(0), scratch.rescale.data()}, idle);
  }
  merge.add(sums);
  merge.store();
}

}  // namespace foveal::cpu::FOVEAL_SIMD_NAME
FOVEAL_SIMD_END
