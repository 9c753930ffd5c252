"""FlashAttention-3's functions, and the private ones that other libraries import.

Causal masks, windows and chunks are aligned to the bottom right. The LSE is -inf on empty rows. `pack_gqa`,
`sm_margin` and `scheduler_metadata` only choose FlashAttention's schedule, and change nothing. Nor does
`num_splits`, except that 1 gives a sequence in a cache the same bits in any batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._attention import _autocast
from foveal._attention._options import Options
from foveal._runtime._tensors import check_tensor
from foveal.compat import _stacked
from foveal.compat._axes import check_axes
from foveal.compat._flags import flag
from foveal.compat.flash_attn import _arguments, _cache
from foveal.compat.flash_attn_3 import _call, _passes

_flash_attn_forward = _passes.forward
_flash_attn_backward = _passes.backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is [B, Sq, Hq, D]; k and v are [B, Sk, Hk, D]. With `return_attn_probs` it returns (out, lse)."""
    added = _call.additions(q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk)
    options = _arguments.scores(softmax_scale, causal, window_size, softcap)
    return _train(q, k, v, options, added, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [B, S, 3, H, D], or [B, S, Hq + 2 * Hk, D] with `num_heads_q`."""
    check_tensor(qkv, "qkv")
    places = _arguments.qkv_places(qkv, num_heads_q)
    if qkv.dim() == 5:
        q, k, v = _stacked.unbind(_autocast.cast(qkv), 2)
    else:
        q, k, v = qkv.split([qkv[place].shape[2] for place in places], 2)
    added = _call.additions(q, k, v, None, (q_descale, k_descale, v_descale), attention_chunk)
    options = _arguments.scores(softmax_scale, causal, window_size, softcap)
    return _train(q, k, v, options, added, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """A side is [total, H, D] if it has `cu_seqlens`, or else padded. `seqused_*` are the rows in use."""
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = _arguments.sequences(*bounds, seqused_q=seqused_q, seqused_k=seqused_k)
    options |= _arguments.scores(softmax_scale, causal, window_size, softcap)
    added = _call.additions(q, k, v, qv, (q_descale, k_descale, v_descale), attention_chunk)
    return _train(q, k, v, options, added, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches after `cache_seqlens` entries, then attends to the caches.

    It has no backward, and `cache_seqlens` is not updated. With `return_softmax_lse` it returns out, lse and
    two empty tensors, where FlashAttention has the results of its splits.
    """
    added = _call.additions(q, k_cache, v_cache, qv, (q_descale, k_descale, v_descale), attention_chunk)
    options = _arguments.sequences(cu_seqlens_q, max_seqlen_q=max_seqlen_q)
    options |= _arguments.scores(softmax_scale, causal, window_size, softcap)
    if num_splits == 1:
        options["batch_invariant"] = True
    with_lse = flag(return_softmax_lse, "return_softmax_lse")
    rotary = _cache.rotary(rotary_cos, rotary_sin, flag(rotary_interleaved, "rotary_interleaved"))
    batch = _call.batch_size(q, cu_seqlens_q)
    with torch.no_grad():
        cache = _cache.locate(
            batch, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
        )
        if any(x is not None for x in (k, v, rotary, cu_seqlens_k_new)):
            advance = added.queries_advance(options)
            packing = cu_seqlens_q, cu_seqlens_k_new
            if rotary is not None and q.dtype.itemsize == 1:
                raise TypeError(
                    f"rotary_cos is given, but q has dtype {q.dtype}; rotate it before quantising"
                )
            scales = {name: scale for name, scale in added.scales.items() if name != "q_scale"}
            q, cache = _cache.append(cache, q, k, v, rotary, advance, *packing, rotary_seqlens, scales)
        results = _call.attend(q, cache.k, cache.v, options | cache.options(), added, with_lse)
    return _call.with_no_splits(*results) if with_lse else results


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [parts, B, S, H, D] outputs by their [parts, B, S, H] LSEs. Returns out and a [B, S, H] LSE."""
    check_axes(out_partial, "out_partial", "parts", "B", "S", "H", "D")
    check_axes(lse_partial, "lse_partial", *out_partial.shape[:-1])
    if out_dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be float16, bfloat16 or float32")
    merged, lse = foveal.merge(out_partial.unbind(), lse_partial.mT.unbind())
    return _call.delivered(merged.to(out_dtype or merged.dtype), out, "out"), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 vector: foveal schedules inside each call, so there is nothing to work out ahead."""
    check_tensor(cache_seqlens, "cache_seqlens")
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _train(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    added: _call.Additions,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if flag(deterministic, "deterministic"):
        options["deterministic"] = True
    return _call.attend(q, k, v, options, added, flag(return_attn_probs, "return_attn_probs"))
