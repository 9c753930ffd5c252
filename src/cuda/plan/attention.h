// A problem in the two forms that kernels take it: what is compiled in, and what is passed at launch.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/problem.h"
#include "cuda/plan/kernel_config.h"
#include "cuda/plan/launch_plan.h"
#include "kernels/scores/attention.h"

namespace foveal::cuda {

/// The side of which a block owns one tile while it streams the other.
enum class Owner : std::uint8_t { queries, keys };

struct TileShape {
  Owner owner = Owner::queries;
  int queries = 0;
  int keys = 0;
  /// The heads that share a tile's rows, which `queries` then counts; see tiles/query_rows.cuh.
  int packed_heads = 1;
  /// Whether the kernel can take sequences that share a tile; see schedule/shared_tiles.cuh.
  bool shares_tiles = false;
  /// Whether a forward sums its keys in chunks; see schedule/chunks.h.
  bool chunks = false;
  /// Whether a tile is heads of one query, which streams its key_indices. Its other rows are then spare.
  bool names_keys = false;
  /// Whether a pre-pass evaluates the mask function for all heads; see passes/pack_function.cuh.
  bool packs_function = false;

  [[nodiscard]] int owned_rows() const {
    return owner == Owner::keys ? keys : names_keys ? packed_heads : queries;
  }
  [[nodiscard]] int streamed_rows() const { return owner == Owner::keys ? queries : keys; }
};

/// Kernels are compiled for head sizes in steps of 16; their loads fill the difference with zeros.
constexpr int compiled_size(int head_size) { return round_up(head_size, 16); }

/// One row of a tile in shared memory, which holds whole panels of 128 bytes.
inline int shared_row_bytes(int columns, DType dtype) {
  return round_up(columns * static_cast<int>(core::size_of(dtype)), 128);
}

/// Whether a score needs no register besides its own, as a bias or a derivative would.
inline bool has_lean_scores(const core::Problem& problem) {
  return has_only(problem.features, kOnlyScaled | kAdditiveTerms);
}

/// As opposed to the padded keys of a training batch, which are no longer than its queries.
inline bool has_cache(const core::Problem& problem) {
  const rules::Layout& queries = problem.sequences.queries;
  const rules::Layout& keys = problem.sequences.keys;
  return problem.pages.given() || (keys.lengths.given() && (queries.packed() || keys.rows > queries.rows));
}

/// Whether the forward is the tile kernel alone, in chunks, whatever the lengths.
inline bool sums_in_chunks(const core::Problem& problem) {
  return problem.has(Features::batch_invariant) && has_only(problem.features, kChunkable);
}

/// Whether a forward may split a tile's keys. Only chunks keep their bits when it does.
inline bool can_split_keys(const core::Problem& problem) {
  return sums_in_chunks(problem) || !problem.has(Features::batch_invariant);
}

/// Whether a pre-pass packs the dense mask into bits. They would be far more than a view whose rows overlap.
inline bool packs_mask(const core::Problem& problem) {
  return problem.has(Features::dense_mask) && !core::rows_overlap(problem.dense_mask());
}

/// Whether enough tiles of that shape would evaluate the mask function alike for a pre-pass to pay.
bool should_pack_function(const core::Problem& problem, const TileShape& shape);

/// The query heads that read each byte of K and V. Heads that were expanded with stride 0 count as one.
int sharing_heads(const core::Problem& problem);

/// Those, if a tile kernel can pack them into its rows. Otherwise 1.
int packable_heads(const core::Problem& problem);

/// Whether sequences could share tiles, if they were tiny.
bool can_share_tiles(const core::Problem& problem);

/// Whether the scale can be applied last, by a multiplication that the softmax needs anyway.
bool folds_scale(const core::Problem& problem);

template <class Memory>
BroadcastTensor broadcast_tensor(const core::BasicBroadcast<Memory>& tensor) {
  return {const_cast<void*>(tensor.data), tensor.strides};
}

/// Without mask tables.
Attention attention_of(const core::Problem& problem);

/// The members that TileWalk needs.
KernelConfig mask_config(const core::Problem& problem, const TileShape& shape);

/// What one kernel does with a bias, apart from adding it.
struct BiasUse {
  /// The kernel brings it through shared memory.
  bool staged = false;
  /// Given if the kernel adds up its gradient.
  std::optional<rules::BroadcastShape> sums{};
};

/// Adds the members that TileRules needs besides. `learned_tensors` has a bit for each captured tensor whose
/// gradient the kernel adds up.
void add_score_config(KernelConfig& config, const core::Problem& problem, const std::array<BiasUse, 2>& uses,
                      int learned_tensors = 0);

}  // namespace foveal::cuda
