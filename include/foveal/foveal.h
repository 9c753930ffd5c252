// Exact fused attention. Calls are thread-safe, and on a GPU they only enqueue work on the given stream.
//
// Bad arguments throw std::invalid_argument (DTypeError for a wrong element type); a failure of the driver
// or the kernel compiler throws std::runtime_error. Later releases append members to these structs, so fill
// them in by name.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "foveal/append_kv.h"
#include "foveal/block_mask.h"
#include "foveal/cache_scales.h"
#include "foveal/function.h"
#include "foveal/merge.h"
#include "foveal/quantise.h"
#include "foveal/resources.h"
#include "foveal/sequences.h"
#include "foveal/softmax.h"
#include "foveal/tensor.h"

namespace foveal {

enum class Backend : std::uint8_t { automatic, cpu, sm90, sm80 };

/// Query i sees key j when i + d - left <= j <= i + d + right. An absent side is unlimited.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

/// bottom_right: d = Sk - Sq, from each sequence's lengths in use. top_left: d = 0.
enum class Corner : std::uint8_t { bottom_right, top_left };

/// The diagonal d of causal masks and windows: a corner, one number, or a [B] index tensor.
using Alignment = std::variant<Corner, std::int64_t, TensorView>;

/// For each key, up to two intervals of queries from which it is hidden.
struct ColumnMask {
  /// int32 or int64 [B or 1, Hm, Sk, 4]: (begin, end, begin, end), each half-open. Hm divides Hq, and head h
  /// reads entry h / (Hq / Hm).
  TensorView hidden{};
  /// Also hides keys j > i + d, with d from this mask's own corner.
  bool causal = false;
  Corner align = Corner::top_left;
  /// int32 or int64 [B or 1, n]: the intervals then hold query i < n if they hold ranks[b, i], clamped to [0,
  /// n). A row that starts with a negative entry ranks each query as itself.
  std::optional<TensorView> ranks{};
};

/// Which keys a query sees. Everything that is given applies together.
struct MaskOptions {
  bool causal = false;
  Window window{};
  Alignment align = Corner::bottom_right;
  std::optional<ColumnMask> columns{};
  /// boolean, broadcastable to [B,Hq,Sq,Sk]; true is visible.
  std::optional<TensorView> dense{};
  /// int32 or int64 [B,Sq,Hk or 1,n], or [total_q,Hk or 1,n]: the only keys that each query sees. A negative
  /// entry names no key, and a repeated one counts twice.
  std::optional<TensorView> key_indices{};
  /// Of (b, h, i, j). True is visible.
  std::optional<Function> function{};
  std::optional<BlockMask> blocks{};
};

enum class AlibiDistance : std::uint8_t { linear, sqrt };

/// score = function((softcap(scale * q.k) + alibi + bias[0]) + bias[1]), in fp32.
struct ScoreOptions {
  /// Positive: softcap(x) = softcap * tanh(x / softcap).
  std::optional<float> softcap{};
  /// fp32 [Hq] or [B,Hq]: alibi = -slope * f(|i + d - j|), with d from the mask options' alignment.
  std::optional<TensorView> alibi_slopes{};
  AlibiDistance alibi_distance = AlibiDistance::linear;
  /// Each broadcastable to [B,Hq,Sq,Sk], in q's dtype or fp32.
  std::array<std::optional<TensorView>, 2> bias{};
  /// fp32 [Hq]: logits that join the softmax's denominator, and so the LSE.
  std::optional<TensorView> sinks{};
  /// Of (score, b, h, i, j).
  std::optional<Function> function{};
};

struct DropoutOptions {
  float probability = 0;
  /// int64 [2] (seed, offset) on q's device. Needed if probability > 0; give both passes the same values.
  std::optional<TensorView> rng_state{};
};

struct Options {
  /// Defaults to 1 / sqrt(D).
  std::optional<float> scale{};
  SequenceOptions sequences{};
  MaskOptions mask{};
  ScoreOptions score{};
  DropoutOptions dropout{};
  CacheScales cache_scales{};
  /// Makes the backward bit-repeatable. The forward always is.
  bool deterministic = false;
  /// A token's forward results have the same bits in any batch, and in training and decode. On the CPU they
  /// always do.
  bool batch_invariant = false;
  /// Lets a GPU round the factors of fp32 products to TF32.
  bool allow_tf32 = false;
  Backend backend = Backend::automatic;
  /// What float8_e4m3 queries are multiplied by. It is fp32, and is broadcast to [B,Hk] or has q's shape with
  /// a last axis of 1. Such queries need float8_e4m3 k and v, and let Hopper multiply in fp8. `out` is then
  /// bfloat16, float16 or float32, and a bias is bfloat16 or float32. There is no backward.
  std::optional<TensorView> q_scale{};
};

struct ForwardTensors {
  TensorView q{};  ///< [B,Sq,Hq,D]
  TensorView k{};  ///< [B,Sk,Hk,D]
  TensorView v{};  ///< [B,Sk,Hk,Dv]
  /// [B,Sq,Hq,Dv], in q's dtype or fp32.
  MutableTensorView out{};
  /// fp32 [B,Hq,Sq] or [Hq,total_q]: the natural log of each row's softmax denominator.
  std::optional<MutableTensorView> lse{};
  /// fp32, lse's shape plus an axis of 2: two terms whose sum is the LSE. Save it for the backward, which
  /// it keeps exact where the scores are too large for one float to hold both. With an axis of 3, the third
  /// number is the row's largest score, or -inf if it sees no key. A sink does not count as a score.
  std::optional<MutableTensorView> stats{};
  /// uint8, out's shape with Dv rounded up to a multiple of 8: what rounding took off a 16-bit out. Save it
  /// for the backward, which it keeps accurate in peaked rows and where K and V have a mean. Each row is
  /// contiguous and starts on 8 bytes. Padding is not written.
  std::optional<MutableTensorView> residual{};
};

struct BackwardTensors {
  TensorView q{};
  TensorView k{};
  TensorView v{};
  TensorView out{};
  /// Exactly one of these two, from the forward.
  std::optional<TensorView> lse{};
  std::optional<TensorView> stats{};
  /// In q's dtype or fp32.
  TensorView grad_out{};
  std::optional<TensorView> grad_lse{};
  /// All three in q's dtype, or all three in fp32. Every element is overwritten.
  MutableTensorView grad_q{};
  MutableTensorView grad_k{};
  MutableTensorView grad_v{};
  /// Computed only if given. Each has its bias's shape, and q's dtype or fp32.
  std::array<std::optional<MutableTensorView>, 2> grad_bias{};
  /// fp32 [Hq].
  std::optional<MutableTensorView> grad_sinks{};
  /// From the forward that wrote `out`.
  std::optional<TensorView> residual{};
  /// For the score function's tensors, in order. Each is computed only if given, and is contiguous.
  std::vector<std::optional<MutableTensorView>> grad_captured{};
};

/// Bytes of workspace that the call with the same arguments needs.
[[nodiscard]] std::size_t workspace_size(const ForwardTensors& tensors, const Options& options = {});
[[nodiscard]] std::size_t workspace_size(const BackwardTensors& tensors, const Options& options = {});

void forward(const ForwardTensors& tensors, const Options& options = {}, const Resources& resources = {});
void backward(const BackwardTensors& tensors, const Options& options = {}, const Resources& resources = {});

/// How the call would run: back end, kernels, tiles and copies. For people; not a stable format.
[[nodiscard]] std::string explain(const ForwardTensors& tensors, const Options& options = {});
[[nodiscard]] std::string explain(const BackwardTensors& tensors, const Options& options = {});

}  // namespace foveal
