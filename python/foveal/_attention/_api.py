"""foveal.attention and foveal.explain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from foveal._attention import _buffers, _calls, _eager, _ops, _out, _wrappers
from foveal._attention._prepare import prepare
from foveal._runtime import _dispatch, _scalars
from foveal.masks import BlockMask, ColumnMask

Declaration = TypeVar("Declaration", bound=Callable[..., Any])


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    **given: Any,
) -> Any:
    if return_lse is not False:
        return_lse = _scalars.optional_flag(return_lse, "return_lse")
    if not type(q) is type(k) is Tensor and (plain := _wrappers.unwrap(q, k, v, out, given)) is not None:
        q, k, v, given, wrap = plain
        inner = _attention(q, k, v, out_dtype=out_dtype, return_lse=return_lse, **given)
        return wrap(*inner) if isinstance(inner, tuple) else wrap(inner)[0]
    q, k, v, options = prepare(q, k, v, given, "attention")
    if out is not None:
        return _out.attention(q, k, v, out, out_dtype, return_lse, options)
    wide = "sinks" in options and _buffers.needs_wide_out(q, out_dtype, options)
    if wide:
        out_dtype = torch.float32
    results: Tensor | tuple[Tensor, ...]
    if _dispatch.can_skip(q, k, v, options.values()) and not options.get("return_max"):
        results = _eager.attention(q, k, v, out_dtype, return_lse, options)
    else:
        each = _ops.attention(q, k, v, out_dtype, return_lse, options)
        results = each if len(each) > 1 else each[0]
    return _buffers.narrowed(results, q.dtype) if wide else results


def _implemented_by(body: Callable[..., Any]) -> Callable[[Declaration], Declaration]:
    """Gives `body` the declared name, signature and docstring, for help() and type checkers.

    A body that takes **keywords spends time only on those that the caller gave.
    """
    return cast(Any, functools.partial(functools.update_wrapper, body))


@_implemented_by(_attention)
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
    key_indices: Tensor | None = None,
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: BlockMask | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    alibi_distance: Literal["linear", "sqrt"] = "linear",
    bias: Tensor | Sequence[Tensor] | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    dropout_p: float = 0.0,
    rng_state: Tensor | tuple[int, int] | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_max: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q @ k^T) @ v, in memory linear in the sequence length.

    In full, a score is score_mod((softcap(scale * q.k) + alibi + bias[0]) + bias[1]), in float32. Any options
    combine, and all masks that are given apply together. Positions i and j count from the start of their
    sequence.

    Args:
        q: [B, Sq, Hq, D], or [total_q, Hq, D] with `cu_seqlens_q`. If it is float8_e4m3fn, k and v must be
            too, and a Hopper GPU multiplies in fp8.
        k: [B, Sk, Hk, D], or [total_k, Hk, D] with `cu_seqlens_k`, or [n_pages, page_size, Hk, D] with
            `page_table`. Query head h reads head h // (Hq / Hk). In q's dtype, or float8_e4m3fn or
            float8_e5m2 under 16-bit queries.
        v: Like k, with a head size Dv of its own. It may be a view of k's leading channels.
        scale: Multiplies the scores. Defaults to D ** -0.5.
        cu_seqlens_q, cu_seqlens_k: [B + 1] rows at which packed sequences start.
        max_seqlen_q, max_seqlen_k: Hints of the longest sequence. The answer is right whatever they are.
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
        key_indices: [B, Sq, Hk or 1, n], or [total_q, Hk or 1, n]: the only keys that each query sees. A
            negative entry names no key, and a repeated one counts twice.
        mask_mod: A function of (b, h, i, j) that is True where key j is visible. It is ordinary Python on
            tensors with no axes, and may index the tensors that it captures.
        block_mask: The blocks of keys that each block of queries sees, from `foveal.masks.blocks` or
            `foveal.masks.from_function`.
        softcap: Positive. Turns x = scale * q.k into softcap * tanh(x / softcap).
        alibi_slopes: [Hq] or [B, Hq]. Adds -slope * f(|i + d - j|). Not differentiable.
        alibi_distance: That f: "linear" or "sqrt".
        bias: A tensor or two, each broadcastable to [B, Hq, Sq, Sk], in q's dtype or float32. Differentiable.
        sinks: [Hq] logits that join the softmax's denominator, and so the lse. Differentiable.
        score_mod: A function of (score, b, h, i, j), like `mask_mod`, that returns the new score. The tensors
            that it captures are differentiable.
        q_scale, k_scale, v_scale: What fp8 q, k and v are multiplied by: a float, a tensor broadcastable to
            [B, Hk], or one for each token, of their own shape with a last axis of 1.
        dropout_p: The share of probabilities to drop, from 0 to 1, in steps of 2 ** -16.
        rng_state: (seed, offset), as an int64 tensor on q's device or as ints. The same state drops the same
            positions. By default it is drawn from PyTorch's generator.
        deterministic: Makes the backward bit-repeatable, as the forward always is. None follows
            `torch.are_deterministic_algorithms_enabled()`. A GPU backward refuses it with `key_indices` or
            block lists for each token.
        batch_invariant: Gives a token's out and lse the same bits in any batch, and in training and decode.
        out: Receives the result, and is returned. In any `out_dtype`, with any strides, and apart from
            every input. Not with autograd.
        out_dtype: q's dtype (the default) or torch.float32. For fp8 queries, bfloat16 (the default), float16
            or float32.
        return_lse: Also return the natural log of each row's softmax denominator.
        return_max: Also return each row's largest score, last. A sink is no score.

    Index tensors are int32 or int64, on q's device. A paged or fp8 cache has no backward, nor has float32 on
    the sm90 back end. q, k and v may be DTensors that are sharded by batch or heads, or jagged nested tensors
    [B, ragged rows, H, D]; the results are then like q.

    Returns:
        out, [B, Sq, Hq, Dv] or [total_q, Hq, Dv]; with `return_lse`, (out, lse), where lse is float32,
        [B, Hq, Sq] or [Hq, total_q]. Both are differentiable. A row that sees no key has out 0, and its lse
        is -inf, or its sink. The largest scores are shaped like lse, have no gradient, and are -inf there.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong, or the back end cannot serve the call.
    """


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str:
    """Says how `attention` would run with these arguments: back end, kernels, tiles and copies, and why.

    It covers the backward too if an input requires grad. Nothing is compiled or run. The text is for people,
    and its format may change.
    """
    out, out_dtype = options.pop("out", None), options.pop("out_dtype", None)
    return_lse = _scalars.optional_flag(options.pop("return_lse", None), "return_lse")
    with torch.set_grad_enabled(out is None or torch.is_grad_enabled()):
        if (plain := _wrappers.unwrap(q, k, v, out, options, runs=False)) is not None:
            q, k, v, options, _ = plain
        for name, value in (("q", q), ("k", k), ("v", v)):
            _buffers.check_input(value, name)
        q, k, v, options = prepare(q, k, v, options, "explain", runs=False)
        if out is not None:
            _out.check(q, k, v, out, out_dtype, options)
        return _calls.explain(q, k, v, out_dtype, return_lse, options, out)
