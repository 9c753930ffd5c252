// What a call asks for beyond softmax(scale * Q K^T) V on dense tensors.
//
// Every back end and kernel family lists the features that it applies, and every fast path those that it may
// overlook. A new feature is in no such list, so it is refused or takes the general path. It is never
// dropped.
#pragma once

#include "rules/portable.h"

namespace foveal {

/// A set. Each name is the set of that one feature.
enum class Features : u32 {  // NOLINT(performance-enum-size): there is room for more
  none = 0,

  /// Index tensors say where the sequences start or end.
  ragged = 1 << 0,
  pages = 1 << 1,
  fp8_cache = 1 << 2,
  gqa = 1 << 3,
  two_batch_axes = 1 << 4,

  /// `causal` or a window.
  band = 1 << 5,
  column_mask = 1 << 6,
  dense_mask = 1 << 7,

  softcap = 1 << 8,
  alibi = 1 << 9,
  /// Only beside `alibi`.
  sqrt_distance = 1 << 10,

  bias = 1 << 11,
  sinks = 1 << 12,
  dropout = 1 << 13,

  deterministic = 1 << 14,
  batch_invariant = 1 << 15,

  /// Only beside `column_mask`, whose intervals then count the queries in another order.
  query_ranks = 1 << 16,
  /// Only beside `fp8_cache`. Each key has scales of its own.
  token_scales = 1 << 17,

  key_indices = 1 << 18,
  /// Only beside `key_indices`; see core::MixedKeys.
  mixed_keys = 1 << 19,
  /// The forward also gives each row's largest score.
  largest_score = 1 << 20,
  score_function = 1 << 21,
  mask_function = 1 << 22,
  block_lists = 1 << 23,
  block_classes = 1 << 24,
  /// Only beside `key_indices`, which are then the keys of each query's own list of blocks.
  token_blocks = 1 << 25,
  /// Only beside `fp8_cache`.
  fp8_queries = 1 << 26,
};

FOVEAL_PORTABLE constexpr Features operator|(Features a, Features b) {
  return static_cast<Features>(static_cast<u32>(a) | static_cast<u32>(b));
}

FOVEAL_PORTABLE constexpr Features operator&(Features a, Features b) {
  return static_cast<Features>(static_cast<u32>(a) & static_cast<u32>(b));
}

/// Those of `a` that are not in `b`.
FOVEAL_PORTABLE constexpr Features operator-(Features a, Features b) {
  return static_cast<Features>(static_cast<u32>(a) & ~static_cast<u32>(b));
}

FOVEAL_PORTABLE constexpr bool has_any(Features set, Features some) { return (set & some) != Features::none; }

FOVEAL_PORTABLE constexpr bool has_only(Features set, Features allowed) {
  return set - allowed == Features::none;
}

/// The masks whose tiles are classified cell by cell; see block_mask.h.
inline constexpr Features kBlockMasks =
    Features::mask_function | Features::block_lists | Features::block_classes;

/// What rules::Mask applies. Code that is built on it has all of these, future ones too.
inline constexpr Features kMaskKinds =
    Features::band | Features::column_mask | Features::query_ranks | Features::dense_mask | kBlockMasks;

/// What rules::Score applies. The same holds for code that is built on that.
inline constexpr Features kScoreTerms = Features::softcap | Features::alibi | Features::sqrt_distance;

/// With only these, the score of a visible pair is just scale * q.k.
inline constexpr Features kOnlyScaled =
    kMaskKinds | Features::ragged | Features::pages | Features::fp8_cache | Features::fp8_queries |
    Features::token_scales | Features::gqa | Features::two_batch_axes | Features::sinks | Features::dropout |
    Features::deterministic | Features::batch_invariant | Features::key_indices | Features::mixed_keys |
    Features::token_blocks | Features::largest_score;

/// These treat all heads of a GQA group alike until the epilogue, so a tile's rows can mix those heads. The
/// masks must then be the same for them.
inline constexpr Features kPackable =
    Features::ragged | Features::pages | Features::fp8_cache | Features::fp8_queries | Features::gqa |
    Features::two_batch_axes | Features::token_scales | Features::band | Features::column_mask |
    Features::query_ranks | kBlockMasks | Features::softcap | Features::score_function | Features::sinks |
    Features::deterministic | Features::largest_score;

/// With only these, a score depends on neither its sequence nor where that starts, so sequences can share
/// tiles.
inline constexpr Features kShareable = Features::ragged | Features::gqa | Features::band | Features::softcap |
                                       Features::sinks | Features::deterministic | Features::largest_score;

/// With only these, `batch_invariant` gives a token the same bits in training, prefill and decode on a GPU.
inline constexpr Features kChunkable =
    (kPackable | kScoreTerms | Features::batch_invariant) - (kMaskKinds - Features::band);

/// The score terms that only add to a score, and so leave its derivative alone.
inline constexpr Features kAdditiveTerms = Features::alibi | Features::sqrt_distance;

}  // namespace foveal
