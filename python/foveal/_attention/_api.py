"""foveal.attention and foveal.explain."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from foveal import _torch
from foveal._attention import _autocast, _buffers, _calls, _eager, _features, _mask_fit, _ops
from foveal._attention._options import Options
from foveal._runtime import _dispatch, _scalars, _tensors
from foveal._runtime._backend import chosen_backend
from foveal.masks import ColumnMask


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
    page_table: Tensor | None = None,
    starts_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: Literal["bottom_right", "top_left"] | int | Tensor = "bottom_right",
    column_mask: ColumnMask | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_distance: Literal["linear", "sqrt"] = "linear",
    bias: Tensor | Sequence[Tensor] | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    dropout_p: float = 0.0,
    rng_state: Tensor | tuple[int, int] | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q @ k^T) @ v, in memory linear in the sequence length.

    In full, a score is (softcap(scale * q.k) + alibi + bias[0]) + bias[1], in float32. Any options combine,
    and all masks that are given apply together. Positions i and j count from the start of their sequence.

    Args:
        q: [B, Sq, Hq, D], or [total_q, Hq, D] with `cu_seqlens_q`.
        k: [B, Sk, Hk, D], or [total_k, Hk, D] with `cu_seqlens_k`, or [n_pages, page_size, Hk, D] with
            `page_table`. Query head h reads head h // (Hq / Hk). In q's dtype, or float8_e4m3fn under 16-bit
            queries.
        v: Like k, with a head size Dv of its own.
        scale: Multiplies the scores. Defaults to D ** -0.5.
        cu_seqlens_q, cu_seqlens_k: [B + 1] rows at which packed sequences start.
        max_seqlen_q, max_seqlen_k: Hints for the choice of tiles. The answer is right whatever they are.
        page_table: [B, pages] each sequence's pages of k and v, in order. Those past its length are unread.
        starts_k: [B] first key in use within each sequence (left padding).
        seqlens_q, seqlens_k: [B] rows in use from each start. The rest is padding, and may hold anything.
        causal: Query i sees key j only if j <= i + d.
        window: (left, right). Query i sees key j only if i + d - left <= j <= i + d + right. None: no limit.
        align: The diagonal d. "bottom_right" is Sk - Sq, from each sequence's lengths in use, and "top_left"
            is 0. An int or a [B] tensor is d itself.
        column_mask: Hides each key from up to two intervals of queries. See `foveal.masks`. With fewer
            queries than keys, build it with `query_length`.
        mask: bool, broadcastable to [B, Hq, Sq, Sk]. True is visible. For packed or paged sequences Sq and Sk
            are any sizes that cover the longest one, here and in `bias` and `column_mask`.
        softcap: Positive. Turns x = scale * q.k into softcap * tanh(x / softcap).
        alibi_slopes: [Hq] or [B, Hq]. Adds -slope * f(|i + d - j|). Not differentiable.
        alibi_distance: That f: "linear" or "sqrt".
        bias: A tensor or two, each broadcastable to [B, Hq, Sq, Sk], in q's dtype or float32. Differentiable.
        sinks: [Hq] logits that join the softmax's denominator, and so the lse. Differentiable.
        k_scale, v_scale: What fp8 k and v are multiplied by: a float, or a tensor broadcastable to [B, Hk].
        dropout_p: The share of probabilities to drop, from 0 to 1, in steps of 2 ** -16.
        rng_state: (seed, offset), as an int64 tensor on q's device or as ints. The same state drops the same
            positions. By default it is drawn from PyTorch's generator.
        deterministic: Makes the backward bit-repeatable, as the forward always is. None follows
            `torch.are_deterministic_algorithms_enabled()`.
        batch_invariant: Gives a sequence's out and lse the same bits alone and in any batch.
        out_dtype: q's dtype (the default) or torch.float32.
        return_lse: Also return the natural log of each row's softmax denominator.

    Index tensors are int32 or int64, on q's device. A paged or fp8 cache has no backward, nor has float32 on
    the sm90 back end.

    Returns:
        out, [B, Sq, Hq, Dv] or [total_q, Hq, Dv]; with `return_lse`, (out, lse), where lse is float32,
        [B, Hq, Sq] or [Hq, total_q]. Both are differentiable. A row that sees no key has out 0, and its lse
        is -inf, or its sink.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong, or the back end cannot serve the call.
    """
    if return_lse is not False:
        return_lse = _scalars.optional_flag(return_lse, "return_lse")
    autocast = _torch.is_any_autocast_enabled()
    if autocast:
        q, k, v = _autocast.inputs(q, k, v, paged=page_table is not None)
    # Every later step walks the options, so those at their defaults are left out.
    options: Options = {"causal": causal}
    if scale is not None:
        options["scale"] = scale
    if window is not None:
        options["window"] = window
    if type(align) is not str or align != "bottom_right":
        options["align"] = align
    if deterministic is not None:
        options["deterministic"] = deterministic
    if batch_invariant is not False:
        options["batch_invariant"] = batch_invariant
    if (backend := chosen_backend(q)) is not None:
        options["backend"] = backend
    if not (
        cu_seqlens_q is None
        and cu_seqlens_k is None
        and max_seqlen_q is None
        and max_seqlen_k is None
        and page_table is None
        and starts_k is None
        and seqlens_q is None
        and seqlens_k is None
    ):
        options.update(
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
            page_table=page_table,
            starts_k=starts_k,
            seqlens_q=seqlens_q,
            seqlens_k=seqlens_k,
        )
    if not (
        column_mask is None
        and mask is None
        and softcap is None
        and alibi_slopes is None
        and alibi_distance == "linear"
        and bias is None
        and sinks is None
        and k_scale is None
        and v_scale is None
        and rng_state is None
        and type(dropout_p) is float
        and dropout_p == 0
    ):
        _tensors.check_tensor(q, "q")
        options.update(
            column_mask=column_mask,
            mask=mask,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            alibi_distance=alibi_distance,
            bias=bias,
            sinks=sinks,
            k_scale=k_scale,
            v_scale=v_scale,
            dropout_p=dropout_p,
            rng_state=rng_state,
        )
        options = _features.normalised(options, q)
        if column_mask is not None:
            _mask_fit.enforce(column_mask, q, k, options)
        if autocast:
            _autocast.widen_biases(options, q)
        if _features.lacks_rng_state(options):
            options["rng_state"] = _features.draw_rng_state(q)
        if _buffers.needs_wide_out(q, out_dtype, options):
            return _buffers.narrowed(_run(q, k, v, torch.float32, return_lse, options), q.dtype)
    return _run(q, k, v, out_dtype, return_lse, options)


def _run(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, return_lse: bool, options: Options
) -> Any:
    if _dispatch.can_skip(q, k, v, options.values()):
        return _eager.attention(q, k, v, out_dtype, return_lse, options)
    out, lse = _ops.attention(q, k, v, out_dtype, options)
    return (out, lse) if return_lse else out


@torch.enable_grad()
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
        _buffers.check_input(value, name)
    out_dtype = options.pop("out_dtype", None)
    return_lse = _scalars.optional_flag(options.pop("return_lse", None), "return_lse")
    q, k, v = _autocast.inputs(q, k, v, paged=options.get("page_table") is not None)
    column_mask = options.get("column_mask")
    options = _features.for_planning({**options, "backend": chosen_backend(q)}, q)
    if column_mask is not None:
        _mask_fit.enforce(column_mask, q, k, options)
    _autocast.widen_biases(options, q)
    return _calls.explain(q, k, v, out_dtype, return_lse, options)
