"""Paddle's five kernel-level entries, with the arguments of `paddle._C_ops`.

Each returns (out, softmax or None, softmax_lse, seed_offset).
"""

from typing import TypeAlias

from foveal.compat._flags import flag
from foveal.compat.paddle import _entries
from foveal.compat.paddle._call import Dropout, Sequences
from foveal.compat.paddle._framework import Tensor

__all__ = [
    "flash_attn",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "flash_attn_varlen_qkvpacked",
    "flashmask_attention",
]

_Outputs: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]


def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fixed_seed_offset: Tensor = None,
    attn_mask: Tensor = None,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
) -> _Outputs:
    drop = Dropout(dropout, is_test, fixed_seed_offset, rng_name)
    return _entries.dense({"q": q, "k": k, "v": v}, drop, attn_mask, causal=causal).outputs(return_softmax)


def flash_attn_qkvpacked(
    qkv: Tensor,
    fixed_seed_offset: Tensor = None,
    attn_mask: Tensor = None,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
) -> _Outputs:
    drop = Dropout(dropout, is_test, fixed_seed_offset, rng_name)
    return _entries.dense({"qkv": qkv}, drop, attn_mask, causal=causal).outputs(return_softmax)


def flash_attn_unpadded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    fixed_seed_offset: Tensor,
    attn_mask: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
) -> _Outputs:
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    drop = Dropout(dropout, is_test, fixed_seed_offset, rng_name)
    call = _entries.varlen(
        {"q": q, "k": k, "v": v}, sequences, drop, attn_mask=attn_mask, causal=causal, scale=scale
    )
    return call.outputs(return_softmax)


def flash_attn_varlen_qkvpacked(
    qkv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    fixed_seed_offset: Tensor,
    attn_mask: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
    varlen_padded: bool = True,
) -> _Outputs:
    sequences = Sequences(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, flag(varlen_padded, "varlen_padded")
    )
    drop = Dropout(dropout, is_test, fixed_seed_offset, rng_name)
    call = _entries.varlen({"qkv": qkv}, sequences, drop, attn_mask=attn_mask, causal=causal, scale=scale)
    return call.outputs(return_softmax)


def flashmask_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    startend_row_indices: Tensor,
    fixed_seed_offset: Tensor = None,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    is_test: bool = False,
    rng_name: str = "",
) -> _Outputs:
    drop = Dropout(dropout, is_test, fixed_seed_offset, rng_name)
    call = _entries.flashmask({"q": q, "k": k, "v": v}, startend_row_indices, drop, causal=causal)
    return call.outputs(return_softmax)
