"""Gradients of q, k and v that are slices of one tensor, written straight into one buffer.

`attention` lays the gradients out as their inputs are, and the backward of `unbind` recognises that layout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._attention import _buffers, _eager
from foveal._attention._options import Options
from foveal._runtime import _dispatch
from foveal._torch._untraced import untraced


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    results = foveal.attention(q, k, v, **options)
    _eager.allocate_gradients_with(results[0] if isinstance(results, tuple) else results, new_gradients)
    return results


def new_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    # The core refuses a cache's backward, so none is allocated.
    if options.get("page_table") is None and k.dtype is q.dtype:
        if (qkv := stacked((q, k, v), 0)) is not None:
            return torch.empty_like(qkv).unbind()
        if (kv := stacked((k, v), 0)) is not None:
            return _buffers.new_gradient(q), *torch.empty_like(kv).unbind()
    return _buffers.new_gradients(q, k, v, options)


def stacked(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.stack(tensors, dim)` as a view outside autograd, or None if their memory does not allow one."""
    first = tensors[0]
    storage, start = first.untyped_storage(), first.storage_offset()
    step = tensors[1].storage_offset() - start if len(tensors) > 1 else 1
    for index, tensor in enumerate(tensors):
        if (
            step <= 0
            or tensor.untyped_storage() is not storage
            or tensor.storage_offset() != start + index * step
            or (tensor.shape, tensor.stride(), tensor.dtype) != (first.shape, first.stride(), first.dtype)
        ):
            return None
    return first.detach().as_strided((len(tensors), *first.shape), (step, *first.stride())).movedim(0, dim)


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`torch.unbind`, whose backward copies nothing if the gradients already lie in one buffer."""
    if x.requires_grad and _dispatch.can_skip(x, x, x):
        return _Unbind.apply(x, dim)
    return x.unbind(dim)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return x.unbind(dim)

    @staticmethod
    @untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        view = stacked(grads, ctx.dim) if all(map(_dispatch.backward_can_skip, grads)) else None
        return torch.stack(grads, ctx.dim) if view is None else view, None
