"""xFormers' six attention functions."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import foveal
from foveal._runtime._tensors import check_tensor
from foveal.compat._axes import check_axes
from foveal.compat._flags import flag
from foveal.compat.xformers.ops.fmha._call import Call, tensor_bias, with_one_head_axis
from foveal.compat.xformers.ops.fmha.attn_bias import AttentionBias
from foveal.compat.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Inputs,
)

_Op = TypeVar("_Op", bound=AttentionOpBase)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
    use_alibi: bool = False,
    alibi_mode: int = 0,
    imp_mode: int = 0,
) -> Tensor:
    """Differentiable attention on [B, M, K], [B, M, H, K] or [B, M, G, H, K].

    Args:
        attn_bias: A tensor to add, [B, (G,) (H,) Mq, Mk], or a class from `attn_bias`.
        p: The dropout probability. There is no training flag.
        op: A pair of operator classes. They can refuse a call, but all run the same kernels.
        use_alibi: Adds -slope * f(distance from the diagonal), with ALiBi's standard slope for each head.
        alibi_mode: That f: 0 is linear, and 1 the square root.
        imp_mode: Changes nothing.

    Raises:
        NotImplementedError: With no `op`, the dtype, the head size or the type of bias is not supported.
        ValueError: `op` does not support them, or a shape or value is wrong.
    """
    inputs = Inputs(
        query, key, value, attn_bias, p, scale, output_dtype, False, use_alibi, alibi_mode, imp_mode
    )
    _check_pair(op, inputs)
    return Call(inputs).attend(False)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    use_alibi: bool = False,
    alibi_mode: int = 0,
    imp_mode: int = 0,
) -> Tensor:
    """`memory_efficient_attention` outside autograd."""
    inputs = Inputs(
        query, key, value, attn_bias, p, scale, output_dtype, False, use_alibi, alibi_mode, imp_mode
    )
    _checked(op, AttentionFwOpBase, inputs)
    with torch.no_grad():
        return Call(inputs).attend(False)[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    use_alibi: bool = False,
    alibi_mode: int = 0,
    imp_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for `memory_efficient_attention_backward`. An empty row's LSE is +inf."""
    _refuse_dropout(p)
    inputs = Inputs(
        query, key, value, attn_bias, p, scale, output_dtype, False, use_alibi, alibi_mode, imp_mode
    )
    out, context = _checked(op, AttentionFwOpBase, inputs).apply(inputs, needs_gradient=True)
    assert context is not None
    return out, context.lse


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionBwOpBase] | None = None,
    use_alibi: bool = False,
    alibi_mode: int = 0,
    imp_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (dq, dk, dv). With a block bias, `lse` may be packed or padded."""
    _refuse_dropout(p)
    check_tensor(output, "output")
    inputs = Inputs(
        query, key, value, attn_bias, p, scale, output.dtype, False, use_alibi, alibi_mode, imp_mode
    )
    grads = _checked(op, AttentionBwOpBase, inputs).apply(Context(lse, output), inputs, grad)
    return grads.dq, grads.dk, grads.dv


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    use_alibi: bool = False,
    alibi_mode: int = 0,
    imp_mode: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for `merge_attentions`. Both are differentiable, and an empty row's LSE is -inf."""
    inputs = Inputs(
        query, key, value, attn_bias, p, scale, output_dtype, True, use_alibi, alibi_mode, imp_mode
    )
    _check_pair((op, None) if isinstance(op, type) else op, inputs)
    call = Call(inputs)
    out, lse = call.attend(True)
    return out, call.shaped_lse(lse)


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Joins attention over disjoint keys: parts [B, M, (G,) H, K] and [B, (G,) H, M], listed or stacked."""
    outs, lses = (list(x.unbind() if isinstance(x, Tensor) else x) for x in (attn_split, lse_split))
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"attn_split holds {len(outs)} parts and lse_split {len(lses)}; they must hold equally many, at "
            "least one"
        )
    check_tensor(outs[0], "attn_split[0]")
    if outs[0].dim() not in (3, 4, 5):
        raise ValueError(f"attn_split[0] has shape {list(outs[0].shape)}; it must be [B, M, (G,) H, K]")
    shape, dtype = outs[0].shape, output_dtype or outs[0].dtype
    lse_shape = (shape[0], *(shape[2:-1] or (1,)), shape[1])
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_axes(out, f"attn_split[{index}]", *shape)
        check_axes(lse, f"lse_split[{index}]", *lse_shape)
    # The result has the dtype of the parts, and must be rounded only once.
    outs = [with_one_head_axis(out if out.dtype == dtype else out.float()) for out in outs]
    out, lse = foveal.merge(outs, [lse.flatten(1, -2).float() for lse in lses])
    return out.view(shape).to(dtype), lse.view(lse_shape) if flag(write_lse, "write_lse") else None


def _checked(op: Any, base: type[_Op], inputs: Inputs) -> type[_Op]:
    if op is None:
        # Clients catch this one to fall back to their own attention.
        base._require(inputs, NotImplementedError)
        return base
    if not (isinstance(op, type) and issubclass(op, base)):
        raise TypeError(
            f"op names {op!r}; it must be None or a subclass of {base.__module__}.{base.__name__}"
        )
    op._require(inputs)
    return op


def _check_pair(op: AttentionOp | None, inputs: Inputs) -> None:
    if op is not None and not (isinstance(op, (tuple, list)) and len(op) == 2):
        raise TypeError(f"op is {op!r}; it must be a pair (FwOp or None, BwOp or None)")
    forward, backward = op or (None, None)
    forward = _checked(forward, AttentionFwOpBase, inputs)
    tensors = inputs.query, inputs.key, inputs.value, tensor_bias(inputs.attn_bias)
    if op is not None and torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        forward._require_backward()
        if backward is not None:
            _checked(backward, AttentionBwOpBase, inputs)


def _refuse_dropout(p: float) -> None:
    if p != 0:
        raise NotImplementedError(
            f"p is {p}, but these functions cannot hand dropout's state from the forward to the backward; "
            "use memory_efficient_attention, or the apply methods of the operator classes"
        )
