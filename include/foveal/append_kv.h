// Writes new tokens into a KV cache.
#pragma once

#include <optional>

#include "foveal/cache_scales.h"
#include "foveal/resources.h"
#include "foveal/tensor.h"

namespace foveal {

/// A rotary embedding. At position p, pair i of channels (x, y) becomes (x c - y s, y c + x s), where
/// c = cos[p, i] and s = sin[p, i]. Channels beyond the pairs stay as they are.
struct Rotary {
  /// [positions, pairs], both in one floating-point dtype.
  TensorView cos{};
  TensorView sin{};
  /// Pair i is channels (2i, 2i + 1), and otherwise (i, i + pairs).
  bool interleaved = false;
};

/// k, v and q may each be float16, bfloat16 or float32. The caches share one of these, or float8_e4m3.
struct AppendTensors {
  MutableTensorView k_cache{};  ///< [B,capacity,Hk,D]
  MutableTensorView v_cache{};  ///< [B,capacity,Hk,Dv]
  TensorView k{};               ///< [B,S,Hk,D]
  TensorView v{};               ///< [B,S,Hk,Dv]
  /// [B] tokens that each sequence holds before the call, and so the position of its first new one.
  TensorView seqlens{};
  /// Both or neither, [B,S,Hq,D] in one dtype. They need `rotary`.
  std::optional<TensorView> q{};
  std::optional<MutableTensorView> rotated_q{};
};

struct AppendOptions {
  /// [B+1] starts; k, v and q are then [total,H,D].
  std::optional<TensorView> cu_seqlens{};
  /// [B,pages]; the caches are then [n_pages,page_size,Hk,D].
  std::optional<TensorView> page_table{};
  /// Applies to k and q.
  std::optional<Rotary> rotary{};
  CacheScales cache_scales{};
};

/// Needs no workspace. A length, position or page that is out of range throws on the CPU, before anything is
/// written; a GPU drops those writes, and makes their rotated queries NaN.
void append_kv(const AppendTensors& tensors, const AppendOptions& options = {},
               const Resources& resources = {});

}  // namespace foveal
