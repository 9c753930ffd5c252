"""The six functions of `paddle.nn.functional.flash_attention`. None of them uses `name`."""

from collections.abc import Sequence
from typing import Any

from foveal.compat._flags import flag
from foveal.compat.paddle import _entries
from foveal.compat.paddle._call import Call, Dropout, Sequences, checked
from foveal.compat.paddle._framework import Tensor


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of [B, S, H, D] tensors. Returns (out, softmax or None).

    A causal mask starts at the top left corner, or with FLAGS_flash_attn_version=3 ends at the bottom right.
    """
    inputs = {"query": query, "key": key, "value": value}
    drop = Dropout(dropout, not flag(training, "training"), fixed_seed_offset, rng_name)
    return _entries.dense(inputs, drop, causal=causal, scale=softmax_scale).pair(return_softmax)


def flash_attn_qkvpacked(
    qkv: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """For qkv of shape [B, S, g + 2, Hk, D], whose last two slots are k and v.

    The query in slot s and column c is head h = s * Hk + c, and reads head h // g of k and v.
    """
    drop = Dropout(dropout, not flag(training, "training"), fixed_seed_offset, rng_name)
    return _entries.dense({"qkv": qkv}, drop, causal=causal).pair(return_softmax)


def flash_attn_unpadded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """For sequences packed as [total, H, D]. A causal mask starts at the top left corner."""
    inputs = {"query": query, "key": key, "value": value}
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    drop = Dropout(dropout, not flag(training, "training"), fixed_seed_offset, rng_name)
    return _entries.varlen(inputs, sequences, drop, causal=causal, scale=scale).pair(return_softmax)


def flash_attn_varlen_qkvpacked(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor = None,
    rng_name: str = "",
    varlen_padded: bool = True,
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """For qkv of shape [total, g + 2, Hk, D].

    With `varlen_padded`, sequence b starts at row b * max_seqlen_q, and the boundaries give only its length.
    """
    sequences = Sequences(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, flag(varlen_padded, "varlen_padded")
    )
    drop = Dropout(dropout, not flag(training, "training"), fixed_seed_offset, rng_name)
    return _entries.varlen({"qkv": qkv}, sequences, drop, causal=causal, scale=scale).pair(return_softmax)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """Attention of [B, S, H, D] or [S, H, D] tensors. A causal mask starts at the top left corner.

    `attn_mask` is added to the scores, or is bool with True for visible. It is [Sq, Sk] or [B, Sq, Sk], or
    has four axes that broadcast to [B, Hq, Sq, Sk]. With no batch axis, three axes are [Hq, Sq, Sk].
    `backend` matters only to distributed tensors, which are refused.
    """
    inputs = {"query": query, "key": key, "value": value}
    unbatched = getattr(query, "ndim", None) == 3
    framework = checked(inputs, "[S, H, D]" if unbatched else _entries.DENSE)
    if not flag(enable_gqa, "enable_gqa") and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"query has {query.shape[-2]} heads and key {key.shape[-2]}; enable_gqa=False needs as many"
        )
    if getattr(attn_mask, "ndim", None) == 3:
        attn_mask = attn_mask.unsqueeze(0 if unbatched else 1)
    tensors = [x.unsqueeze(0) if unbatched else x for x in inputs.values()]
    drop = Dropout(dropout_p, not flag(training, "training"))
    out = Call(
        framework, tensors, drop, attn_mask=attn_mask, causal=flag(is_causal, "is_causal"), scale=scale
    ).out
    return out.squeeze(0) if unbatched else out


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | Sequence[int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Tensor = None,
) -> Any:
    """Attention under a FlashMask. Returns out, or the list of out and what else is asked for.

    Args:
        startend_row_indices: [B, heads, Sk, 1, 2 or 4], as `foveal.masks.from_flashmask` reads them.
        window_size: (left, right), or one int for both: the keys that a query sees on each side of itself.
        block_mask: [B, heads, Sq / 128, Sk / 128], rounded up, beside indices or a window. 0 hides a block.
    """
    inputs = {"query": query, "key": key, "value": value}
    drop = Dropout(dropout, not flag(training, "training"), fixed_seed_offset, rng_name)
    if startend_row_indices is None and window_size is None:
        if block_mask is not None:
            raise ValueError("block_mask is given alone; it needs startend_row_indices or window_size")
        call = _entries.dense(inputs, drop, causal=causal, scale=softmax_scale)
    elif startend_row_indices is not None and window_size is not None:
        raise ValueError("startend_row_indices and window_size are both given; give at most one")
    else:
        window = None if window_size is None else _sides(window_size)
        call = _entries.flashmask(
            inputs,
            startend_row_indices,
            drop,
            causal=causal,
            window=window,
            block_mask=block_mask,
            scale=softmax_scale,
        )
    outputs = [call.out]
    if flag(return_softmax_lse, "return_softmax_lse"):
        outputs.append(call.lse())
    if flag(return_seed_offset, "return_seed_offset"):
        outputs.append(call.seed_offset())
    return outputs if len(outputs) > 1 else call.out


def _sides(window_size: object) -> tuple[int, int]:
    match window_size:
        case int(both):
            return both, both
        case (int(left), int(right)):
            return left, right
    raise TypeError(f"window_size is {window_size!r}; it must be an int or a pair of ints")
