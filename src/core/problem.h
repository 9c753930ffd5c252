// One checked, normalised description of an attention call. Back ends see nothing else.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>

#include "core/functions/function.h"
#include "foveal/foveal.h"
#include "rules/broadcast.h"
#include "rules/dropout.h"
#include "rules/features.h"
#include "rules/key_indices.h"
#include "rules/mask.h"
#include "rules/pages.h"
#include "rules/query_scales.h"
#include "rules/score.h"
#include "rules/sequences.h"

namespace foveal::core {

inline constexpr int kMaxHeadSize = 576;

constexpr bool is_fp8(DType dtype) { return dtype == DType::float8_e4m3 || dtype == DType::float8_e5m2; }

constexpr std::size_t size_of(DType dtype) {
  if (dtype == DType::boolean || dtype == DType::uint8 || is_fp8(dtype)) return 1;
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 2;
  return dtype == DType::int64 ? 8 : 4;
}

/// A tensor addressed as [outer batch, inner batch, row, head, channel]. An LSE has one channel and `stats`
/// has two. Axes of size 1 have stride 0, but for the channel axis, which then has stride 1. `data` is null
/// for an optional tensor that was not given, and may be null for an empty one.
template <class Memory>
struct BasicRows {
  Memory* data = nullptr;
  DType dtype = DType::float32;
  rules::Strides strides{};
};

using InputRows = BasicRows<const void>;
using OutputRows = BasicRows<void>;

/// A tensor that is broadcast to the scores. `shape` is its own: each size is 1 or the full one. With packed
/// sequences the full size is any that covers the longest sequence. Axes of size 1 have stride 0.
template <class Memory>
struct BasicBroadcast {
  /// `data` may be null for an empty tensor too.
  bool given = false;
  Memory* data = nullptr;
  DType dtype = DType::float32;
  rules::BroadcastShape shape{};
  rules::BroadcastStrides strides{};
};

using InputBroadcast = BasicBroadcast<const void>;
using OutputBroadcast = BasicBroadcast<void>;

/// The shape of what is in memory: 1 along an axis that was expanded with stride 0.
rules::BroadcastShape stored_shape(const InputBroadcast& tensor);

/// Whether it is a view such as a Toeplitz matrix, which a copy would expand.
bool rows_overlap(const InputBroadcast& tensor);

/// A latent cache that holds each key in three pieces, all with k's leading axes:
///
///   k = [narrow * scales, tail]      v = k's leading channels
///
/// `narrow` is e4m3. `tail` is in q's dtype, to which the product is rounded. Each scale serves an equal run
/// of narrow channels. It is fp32, or a uint8 e that stands for 2^(e - 127).
template <class Tensor>
struct MixedKeys {
  Tensor narrow{};
  Tensor scales{};
  Tensor tail{};
};

/// What the two passes share. Batch size, row counts and heads may be 0; head sizes are at least 1. With
/// packed rows and batch size 0 there are no rows either.
struct Problem {
  Device device{};
  /// On a GPU, this may still be `automatic`.
  Backend backend = Backend::cpu;
  /// Says which of the members below count.
  Features features = Features::none;
  int query_heads = 0;
  int key_heads = 0;
  int head_size = 0;
  int value_size = 0;
  rules::Sequences sequences{};
  /// If given, k and v are pools, and `sequences.keys.rows` is the most rows that a sequence's pages can
  /// hold.
  rules::PageTable pages{};
  rules::MaskTerms mask{};
  rules::BroadcastShape dense_mask_shape{};
  /// The longest sequence that the block mask covers.
  rules::BroadcastShape block_coverage{.queries = rules::kMaxRows, .keys = rules::kMaxRows};
  SharedFunction mask_function{};
  /// Under Features::token_blocks it has only a count.
  rules::KeyIndices key_indices{};
  rules::ScoreTerms score{};
  SharedFunction score_function{};
  /// Added in this order. Either may be given alone.
  std::array<InputBroadcast, 2> bias{};
  rules::HeadValues sinks{};
  rules::DropoutTerms dropout{};
  rules::QueryScales q_scales{};
  /// By sequence and key head. Given only if k and v are fp8; otherwise they have q's dtype.
  rules::HeadValues k_scale{};
  rules::HeadValues v_scale{};
  /// In place of those: fp32, with one channel for each row and head of k or v.
  InputRows k_token_scales{};
  InputRows v_token_scales{};
  /// In place of k and v, with the width of `narrow` and the channels that each scale serves.
  MixedKeys<InputRows> mixed_keys{};
  int narrow_size = 0;
  int scaled_run = 0;
  /// The caller's hints, or else the most rows possible. They may choose tiles but never bound a loop.
  int likely_queries = 0;
  int likely_keys = 0;
  bool allow_tf32 = false;
  InputRows q{};
  InputRows k{};
  InputRows v{};

  [[nodiscard]] bool has(Features some) const { return has_any(features, some); }
  /// q's dtype, or the one that fp8 queries are widened to.
  [[nodiscard]] DType element() const { return is_fp8(q.dtype) ? DType::bfloat16 : q.dtype; }
  /// Whether tiles inside the band may be hidden too.
  [[nodiscard]] bool is_sparse() const { return has(kMaskKinds - Features::band); }
  /// Adding that many terms one after another in fp32 loses more than the tree that PyTorch sums them in.
  /// Only results in fp32 are fine enough to show it.
  [[nodiscard]] bool is_long_sum(i64 terms) const {
    constexpr i64 kMostPlainTerms = 32;
    return q.dtype == DType::float32 && terms > kMostPlainTerms;
  }
  [[nodiscard]] InputBroadcast dense_mask() const {
    return {has(Features::dense_mask), mask.dense.flags, DType::boolean, dense_mask_shape,
            mask.dense.strides};
  }
  /// The call's band, with the causal edge of its column mask.
  [[nodiscard]] rules::BandMask band_of(const rules::Sequence& sequence) const {
    return mask.columns.band(mask.band, sequences.origin, sequence);
  }
  /// How many query heads in a row have the same masks.
  [[nodiscard]] int heads_alike() const;

  /// An entry of a query's key_indices.
  [[nodiscard]] i64 key_index(const rules::Sequence& sequence, int query, int key_head, int slot) const {
    return has(Features::token_blocks)
               ? mask.block_lists.key_index(sequence, key_head * group_size(), query, slot)
               : key_indices.at(sequence, query, key_head, slot);
  }

  [[nodiscard]] int group_size() const { return key_heads == 0 ? 1 : query_heads / key_heads; }
  /// Whether v is k's leading channels, as in latent attention, so that one read serves both.
  [[nodiscard]] bool values_are_keys() const {
    const bool is_view = k.data == v.data && k.strides == v.strides && value_size <= head_size;
    return has(Features::mixed_keys) || (is_view && !has(Features::token_scales));
  }
};

/// A row's stats are (m, log of the sum of exp(score - m)). The row max m is one of the row's
/// scores or its sink, at most 6 below the largest. The sum includes the sink and ignores dropout. An empty
/// or padding row has (sink, 0), or (-inf, 0). With Features::largest_score, a third channel follows.
struct ForwardProblem : Problem {
  OutputRows out{};
  /// Only beside a 16-bit `out`; see rules/residual.h.
  OutputRows residual{};
  OutputRows lse{};
  OutputRows stats{};
};

struct BackwardProblem : Problem {
  InputRows out{};
  InputRows residual{};
  /// One of these two. An LSE stands for the stats (lse, 0).
  InputRows lse{};
  InputRows stats{};
  InputRows grad_out{};
  InputRows grad_lse{};
  OutputRows grad_q{};
  OutputRows grad_k{};
  OutputRows grad_v{};
  std::array<OutputBroadcast, 2> grad_bias{};
  /// Only the head axis is longer than 1.
  OutputBroadcast grad_sinks{};
  CapturedGradients grad_captured{};
  /// See PrivateOptions.
  bool may_sum_grad_v = false;

  [[nodiscard]] bool learns_captured() const {
    return std::ranges::any_of(grad_captured, [](const auto& gradient) { return gradient.has_value(); });
  }

  /// See rules/delta_error.h.
  [[nodiscard]] bool corrects_delta() const {
    return has(Features::score_function) && q.dtype != DType::float32 &&
           (learns_captured() || grad_bias[0].given || grad_bias[1].given);
  }
};

/// A mask function whose blocks are to be classified. It has no q, k or v.
struct ClassifyProblem : Problem {
  rules::BlockClasses classes{};
};

/// Choices below the public API, for adapters and context parallelism.
struct PrivateOptions {
  /// Tensors are [B,N,S,H,D], an LSE is [B,N,H,S], and index tensors have B * N entries. Excludes packing.
  bool two_batch_axes = false;
  /// A query or key origin needs an explicit alignment, since a shard does not know the whole lengths.
  /// Tensors are indexed by local positions, but a column mask's intervals and its diagonal, ALiBi distances
  /// and dropout go by global ones. With dropout, the query and key origins are multiples of 16.
  rules::Origin origin{};
  /// k and v then give only their shapes. It needs key_indices, and has no backward.
  std::optional<MixedKeys<TensorView>> mixed_keys{};
  /// v is k's leading channels, and the caller will add grad_v to those of grad_k. A kernel may then do so
  /// itself, and leave zeros in grad_v.
  bool may_sum_grad_v = false;
};

/// Checks shapes, dtypes, devices and options. Reads no tensor's contents.
ForwardProblem make_problem(const ForwardTensors& tensors, const Options& options,
                            const PrivateOptions& private_options = {});
BackwardProblem make_problem(const BackwardTensors& tensors, const Options& options,
                             const PrivateOptions& private_options = {});
ClassifyProblem make_problem(const Function& mask, const BlockGrid& grid, const MutableTensorView& classes);

}  // namespace foveal::core
