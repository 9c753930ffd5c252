"""foveal.attention and foveal.explain."""

from typing import Any, Literal

import torch
from torch import Tensor

from foveal import _calls, _eager, _native, _ops
from foveal._backend import chosen_backend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    starts_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Literal["bottom_right", "top_left"] | int | Tensor = "bottom_right",
    deterministic: bool | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q @ k^T) @ v, in memory linear in the sequence length.

    Args:
        q: [B, Sq, Hq, D], or [total_q, Hq, D] with `cu_seqlens_q`.
        k: [B, Sk, Hk, D], or [total_k, Hk, D] with `cu_seqlens_k`. Query head h reads head h // (Hq / Hk).
        v: Like k, with a head size Dv of its own.
        scale: Multiplies the scores. Defaults to D ** -0.5.
        cu_seqlens_q, cu_seqlens_k: [B + 1] rows at which packed sequences start.
        max_seqlen_q, max_seqlen_k: Hints for the choice of tiles. The answer is right whatever they are.
        starts_k: [B] first key in use within each sequence (left padding).
        seqlens_q, seqlens_k: [B] rows in use from each start. The rest is padding, and may hold anything.
        causal: Query i sees key j only if j <= i + d.
        window: (left, right). Query i sees key j only if i + d - left <= j <= i + d + right. None: no limit.
        align: The diagonal d. "bottom_right" is Sk - Sq, from each sequence's lengths in use, and "top_left"
            is 0. An int or a [B] tensor is d itself.
        deterministic: Makes the backward bit-repeatable, as the forward always is. None follows
            `torch.are_deterministic_algorithms_enabled()`.
        out_dtype: q's dtype (the default) or torch.float32.
        return_lse: Also return the natural log of each row's softmax denominator.

    Index tensors are int32 or int64, on q's device.

    Returns:
        out, [B, Sq, Hq, Dv] or [total_q, Hq, Dv]; with `return_lse`, (out, lse), where lse is float32,
        [B, Hq, Sq] or [Hq, total_q]. Both are differentiable. A row that sees no key has out 0 and lse -inf.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong, or the back end cannot serve the call.
    """
    options = {
        "scale": scale,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "starts_k": starts_k,
        "seqlens_q": seqlens_q,
        "seqlens_k": seqlens_k,
        "causal": causal,
        "window": window,
        "align": align,
        "deterministic": deterministic,
        "backend": chosen_backend(q),
    }
    if torch._C._is_any_autocast_enabled():
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if not torch.compiler.is_compiling() and _eager.applies(q, k, v):
        return _eager.attention(q, k, v, out_dtype, return_lse, options)
    out, lse, _ = _ops.attention(q, k, v, out_dtype, options)
    return (out, lse) if return_lse else out


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """Says how `attention` would run with these arguments: back end, kernels, tiles and copies, and why.

    It covers the backward too if an input requires grad. Nothing is compiled or run. The text is for people,
    and its format may change.
    """
    known = attention.__kwdefaults__ or {}
    if unknown := options.keys() - known.keys():
        raise TypeError(
            f"explain() got an unexpected keyword argument {min(unknown)!r}; it takes {list(known)}"
        )
    for name, value in (("q", q), ("k", k), ("v", v)):
        _calls.check_input(value, name)
    with_backward = q.requires_grad or k.requires_grad or v.requires_grad
    out_dtype, return_lse = options.pop("out_dtype", None), options.pop("return_lse", False)
    q, k, v = map(_autocast, (q, k, v))
    passes = _calls.tensors_for_planning(q, k, v, out_dtype, return_lse, with_backward)
    options = _calls.with_determinism({**options, "backend": chosen_backend(q)})
    explainers = (_native.explain_forward, _native.explain_backward)
    return "\n".join(
        explainer(tensors, options, _calls.to_capsule)
        for explainer, tensors in zip(explainers, passes, strict=False)
    )


def _autocast(tensor: Tensor) -> Tensor:
    """Casts as autocast does for PyTorch's own attention, which leaves float64 alone."""
    if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        device = tensor.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
