"""The forward and backward of one call, in either framework and without autograd."""

import math
from collections.abc import Sequence
from typing import Any

from foveal import _native
from foveal._runtime import _hook
from foveal.compat.paddle._framework import Framework, Tensor


class Passes:
    """Their inputs are q, k and v, or else qkv, and then any additive mask."""

    lse: Tensor
    _stats: Tensor

    def __init__(self, framework: Framework, is_packed: bool, options: dict[str, Any]) -> None:
        self.framework, self.is_packed, self.options = framework, is_packed, options
        self._float32 = framework.ops.float32

    def forward(self, inputs: Sequence[Tensor], trains: bool) -> list[Tensor]:
        """The results that the backward needs: the output, and then any residual."""
        q, k, v, bias = self._unpacked(inputs)
        *batch, rows, heads, _ = q.shape
        out = q.new_empty([*batch, rows, heads, v.shape[-1]])
        self.lse = q.new_empty([*batch, heads, rows], dtype=self._float32)
        self._stats = q.new_empty([*batch, heads, rows, 2], dtype=self._float32)
        if _lacks_heads(q, k, v):
            return [out.new_zeros(out.shape)]
        residual = None
        if trains and q.dtype != self._float32:
            channels = v.shape[-1] + -v.shape[-1] % _native.residual_alignment
            residual = q.new_empty([*batch, rows, heads, channels], dtype=self.framework.ops.uint8)
        results = out, self.lse, self._stats, residual
        self.framework.run(_hook.core.forward, (q, k, v, *results), self.options | {"bias": bias})
        return [out] if residual is None else [out, residual]

    def backward(
        self, grad_out: Tensor, results: Sequence[Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool]
    ) -> tuple[Tensor, ...]:
        """The gradient of each input, or None where it is not wanted."""
        if self.framework.ops.is_grad_enabled():
            raise NotImplementedError("foveal's attention has no double backward; leave out create_graph")
        q, k, v, bias = self._unpacked(inputs)
        out, residual = (*results, None)[:2]
        if _lacks_heads(q, k, v):
            grads = [x.new_zeros(x.shape) for x in inputs]
        else:
            grads = [x.new_empty(x.shape) for x in (inputs if bias is None or wanted[-1] else inputs[:-1])]
            tensors = (q, k, v, out, None, self._stats, grad_out, None, *self._unpacked(grads), None, None)
            self.framework.run(_hook.core.backward, (*tensors, residual), self.options | {"bias": bias})
        return tuple(grads[index] if is_wanted else None for index, is_wanted in enumerate(wanted))

    def signed_probabilities(self, inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """float32 [B, Hq, Sq, Sk], negative where dropped. They come as the gradient of a zero bias."""
        q, k, v, bias = self._unpacked(inputs)
        zero_bias = q.new_zeros(shape, dtype=self._float32)
        if _lacks_heads(q, k, v) or not math.prod(shape):
            return zero_bias
        options = self.options | {"bias": zero_bias, "second_bias": bias}
        zeros, ones = q.new_zeros([*q.shape[:-1], v.shape[-1]]), v.new_ones(v.shape)
        unused = [x.new_empty(x.shape) for x in (q, k, v)]

        def by_scores(grad_out: Tensor, grad_lse: Tensor) -> Tensor:
            grad = zero_bias.new_empty(shape)
            given = (q, k, ones, zeros, None, self._stats, grad_out, grad_lse)
            self.framework.run(_hook.core.backward, (*given, *unused, grad, None, None, None), options)
            return grad

        # The LSE depends on every visible score. With values of 1 and an output of 0, only kept ones count.
        probabilities = by_scores(zeros, self.lse.new_ones(self.lse.shape))
        if shape[3] > 1:
            kept = by_scores(zeros.new_ones(zeros.shape), None)
        else:
            # For a lone key a GPU reads only the LSE's gradient. But then the output shows what is kept.
            out = zeros.new_empty(zeros.shape)
            self.framework.run(
                _hook.core.forward, (q, k, ones, out, None, None, None), self.options | {"bias": bias}
            )
            kept = by_scores(zeros, out[..., 0].transpose(-1, -2).float())
        return self.framework.ops.where((kept > 0) | (probabilities == 0), probabilities, -probabilities)

    def _unpacked(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """q, k, v and the mask or None. The parts of a contiguous qkv are views."""
        if not self.is_packed:
            return (*inputs, None)[:4]
        qkv, bias = inputs[0], inputs[1] if len(inputs) > 1 else None
        return qkv[..., :-2, :, :].flatten(-3, -2), qkv[..., -2, :, :], qkv[..., -1, :, :], bias


def _lacks_heads(*tensors: Tensor) -> bool:
    """The core takes every other kind of empty tensor."""
    return any(0 in list(x.shape)[-2:] for x in tensors)
