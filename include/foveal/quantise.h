// Rounds 16-bit q, k and v to float8_e4m3, for a forward that multiplies in fp8.
#pragma once

#include <cstddef>
#include <optional>

#include "foveal/resources.h"
#include "foveal/sequences.h"
#include "foveal/tensor.h"

namespace foveal {

/// Rows that no sequence uses are neither read nor written.
struct QuantiseTensors {
  /// As in a forward, and all float16 or all bfloat16.
  TensorView q{};
  TensorView k{};
  TensorView v{};
  /// float8_e4m3, with the same shapes.
  MutableTensorView q8{};
  MutableTensorView k8{};
  MutableTensorView v8{};
  /// fp32: q's shape with a last axis of 1, then [B,Hk] twice.
  MutableTensorView q_scale{};
  MutableTensorView k_scale{};
  MutableTensorView v_scale{};
  /// fp32, shaped like an LSE. If it is given, each sequence's keys lose their mean, and this is what each
  /// query's dot products lose with it. A softmax ignores that, but add scale * shift to the LSE. Leave it
  /// out for a forward with a softcap, sinks or a score function.
  std::optional<MutableTensorView> shift{};
};

/// Sequences must not share rows, and cannot be paged.
[[nodiscard]] std::size_t workspace_size(const QuantiseTensors& tensors,
                                         const SequenceOptions& sequences = {});
void quantise(const QuantiseTensors& tensors, const SequenceOptions& sequences = {},
              const Resources& resources = {});

}  // namespace foveal
