"""Eager calls on plain tensors. They skip the dispatcher, which costs more than the rest of the call."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveal import _native
from foveal._attention import _calls, _ops
from foveal._attention._calls import Options
from foveal._torch._untraced import untraced

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_USUAL_TYPES = _ops.IMMUTABLE.union(_PLAIN_TYPES)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_transforms_active = torch._C._are_functorch_transforms_active
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
# Set while `is_grads_batched` maps a backward.
_BATCHED_GRADS = torch._C._dispatch_key_parse("VmapMode")


def _nothing_intercepts() -> bool:
    # These five together cost less than fetching the thread's set of dispatch keys.
    return not (
        _dispatch_modes()
        or _is_tracing()
        or _transforms_active()
        or _is_included(_PRE_DISPATCH)
        or forward_ad._current_level >= 0
    )


def applies(q: Tensor, k: Tensor, v: Tensor, others: Collection[object] = ()) -> bool:
    """`others` holds the call's remaining arguments, or at least its tensors."""
    return (
        not torch.compiler.is_compiling()
        and type(q) in _PLAIN_TYPES
        and type(k) in _PLAIN_TYPES
        and type(v) in _PLAIN_TYPES
        and (_USUAL_TYPES.issuperset(map(type, others)) or not any(map(_is_subclassed, others)))
        and not q.is_meta
        and _nothing_intercepts()
    )


def _is_subclassed(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) not in _PLAIN_TYPES


def applies_backward(grad_out: Tensor, others: Collection[object] = ()) -> bool:
    """Under create_graph it does not, since only an operator leaves a node behind."""
    return (
        applies(grad_out, grad_out, grad_out, others)
        and not torch.is_grad_enabled()
        and not _is_included(_BATCHED_GRADS)
    )


@untraced
def attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, return_lse: bool, options: Options
) -> Tensor | tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        if ("bias" in options or "sinks" in options) and any(_calls.learned(options)):
            return _apply((out_dtype, return_lse, options), q, k, v, *map(options.get, _calls.LEARNABLE))
        if q.requires_grad or k.requires_grad or v.requires_grad:
            return _apply((out_dtype, return_lse, options), q, k, v)
    out, lse, _ = _calls.new_results(q, v, out_dtype, return_lse, False)
    _calls.run(_native.forward, (q, k, v, out, lse, None, None), options)
    return out if lse is None else (out, lse)


def allocate_gradients_with(out: Tensor, new_gradients: Callable[..., tuple[Tensor, ...]]) -> None:
    """Replaces `_calls.new_gradients` in the backward of the call that returned `out`, if it was eager."""
    if not torch.compiler.is_compiling() and type(node := out.grad_fn) is FovealAttention._backward_cls:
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
        out, lse, stats = _calls.new_results(q, v, out_dtype, return_lse, True)
        residual = _calls.new_residual(out)
        _calls.run(_native.forward, (q, k, v, out, lse, stats, residual), options)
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
        # Under create_graph the operator leaves a node behind that refuses a second derivative.
        if not applies_backward(grad_out, (grad_lse,)):
            return None, *_ops.attention_backward(saved, grad_out, grad_lse, wanted or (False,) * 3, options)
        q, k, v, out, stats, residual = saved
        option_grads = _calls.new_option_gradients(options, wanted) if wanted else (None, None, None)
        grads = *getattr(ctx, "new_gradients", _calls.new_gradients)(q, k, v, options), *option_grads
        tensors = (q, k, v, out, None, stats, grad_out, grad_lse, *grads, residual)
        _calls.run(_native.backward, tensors, _calls.with_determinism(options))
        return None, *grads


# Function.apply only adds support for torch.func, which never reaches this module.
_apply = super(torch.autograd.Function, FovealAttention).apply
