"""Eager calls on plain tensors. They skip the dispatcher, which costs more than the rest of the call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal import _torch
from foveal._attention import _buffers, _calls, _latent, _ops
from foveal._attention._options import LEARNABLE, Options
from foveal._runtime import _dispatch, _hook
from foveal._torch._untraced import untraced

_LEARNABLE_SET = frozenset(LEARNABLE)
_NONE_WANTED = (False,) * len(LEARNABLE)
# Those of both biases and the sinks. The extension module needs none for captured tensors.
_NO_GRADIENTS = (None,) * 3


@untraced
def attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, return_lse: bool, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        if not _LEARNABLE_SET.isdisjoint(options) and any(_buffers.learned(options)):
            return _apply((out_dtype, return_lse, options), q, k, v, *map(options.get, LEARNABLE))
        if q.requires_grad or k.requires_grad or v.requires_grad:
            return _apply((out_dtype, return_lse, options), q, k, v)
    out, lse, _ = _buffers.new_results(q, v, out_dtype, return_lse, 0)
    _calls.run(_hook.core.forward, (q, k, v, out, lse, None, None), options)
    return out if lse is None else (out, lse)


def allocate_gradients_with(out: Tensor, new_gradients: Callable[..., tuple[Tensor, ...]]) -> None:
    """Replaces `_buffers.new_gradients` in the backward of the call that returned `out`, if it was eager."""
    if not torch.compiler.is_compiling() and type(node := out.grad_fn) is _torch.node_type(FovealAttention):
        vars(node)["new_gradients"] = new_gradients


class FovealAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[torch.dtype | None, bool, Options],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *learnable: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`learnable` repeats those options for autograd to see, or is empty if none requires grad."""
        out_dtype, return_lse, options = call
        out, lse, stats = _buffers.new_results(q, v, out_dtype, return_lse, 2)
        residual = _buffers.new_residual(out)
        _calls.run(_hook.core.forward, (q, k, v, out, lse, stats, residual), options)
        if "key_indices" in options and v.requires_grad and _latent.is_slice(k, v):
            ctx.onlookers, v = _latent.Onlookers(v), v.detach()
        _ops.save_for_backward(ctx, (q, k, v, out, stats, residual), options)
        if lse is None:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @untraced
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        saved, grad_out, options = _ops.restore(ctx, grad_out)
        wanted = ctx.needs_input_grad[4:]
        # Under create_graph the operator records an autograd node, which refuses a second derivative.
        if not _dispatch.backward_can_skip(grad_out, (grad_lse,)):
            return None, *_ops.attention_backward(saved, grad_out, grad_lse, wanted or _NONE_WANTED, options)
        q, k, v, out, stats, residual = saved
        option_grads = _buffers.new_option_gradients(options, wanted) if wanted else _NO_GRADIENTS
        grads = *getattr(ctx, "new_gradients", _buffers.new_gradients)(q, k, v, options), *option_grads
        tensors = (q, k, v, out, None, stats, grad_out, grad_lse, *grads, residual)
        options = _calls.with_determinism(options)
        onlookers = getattr(ctx, "onlookers", None)
        if (
            onlookers
            and _latent.is_slice(k, v)
            and _latent.passes_gradient_to_k(ctx.next_functions[1], ctx.next_functions[2], onlookers)
        ):
            _calls.run(_hook.core.backward, tensors, {**options, "may_sum_grad_v": True})
            grad_q, grad_k, grad_v, *others = grads
            grad_k[..., : v.shape[-1]] += grad_v
            return None, grad_q, grad_k, None, *others
        _calls.run(_hook.core.backward, tensors, options)
        return None, *grads


_apply = _torch.direct_apply(FovealAttention)
