// Scale, mask and softmax in one pass over a score matrix. Neither call needs a workspace.
#pragma once

#include <optional>

#include "foveal/resources.h"
#include "foveal/tensor.h"

namespace foveal {

/// Give both passes the same options.
struct SoftmaxOptions {
  float scale = 1;
  /// Hides key j from query i when j > i + Sk - Sq.
  bool causal = false;
};

struct SoftmaxForwardTensors {
  /// [..., Sq, Sk], or one row [Sk]: float16, bfloat16 or float32.
  TensorView x{};
  /// boolean or uint8, broadcastable to x. Any value but 0 hides.
  std::optional<TensorView> hidden{};
  /// Like x.
  MutableTensorView out{};
};

/// All three have x's shape and dtype.
struct SoftmaxBackwardTensors {
  /// From the forward.
  TensorView out{};
  TensorView grad_out{};
  MutableTensorView grad_x{};
};

/// out = softmax(scale * x) over the visible entries of each row. Hidden entries are 0.
void scaled_masked_softmax(const SoftmaxForwardTensors& tensors, const SoftmaxOptions& options = {},
                           const Resources& resources = {});

/// grad_x = scale * out * (grad_out - sum(grad_out * out)). Where out is 0, grad_out is ignored.
void scaled_masked_softmax_backward(const SoftmaxBackwardTensors& tensors, const SoftmaxOptions& options = {},
                                    const Resources& resources = {});

}  // namespace foveal
