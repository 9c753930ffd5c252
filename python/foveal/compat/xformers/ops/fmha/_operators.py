"""The raw operators behind each class's `OPERATOR`, and their registration under xFormers' names."""

import functools

import torch
from torch import Tensor

import foveal
from foveal._attention import _autocast, _explicit
from foveal._attention._options import Options
from foveal._torch._untraced import untraced
from foveal.compat import _lse
from foveal.compat._axes import check_axes
from foveal.compat._flags import flag
from foveal.compat.xformers.ops.fmha import _alibi, _call, _padded_lse
from foveal.compat.xformers.ops.fmha._records import Inputs


def flash_fwd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p: float,
    softmax_scale: float,
    is_causal: bool,
    window_size: int,
    return_softmax: bool,
    use_alibi: bool,
    alibi_mode: int,
    imp_mode: int,
    rng_state: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns out, lse, and then query, key, value and out again, as no head is padded.

    With `cu_seqlens_q`, tensors are [total, H, K], and the LSE is [sequences, H, max_seqlen_q].
    """
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = _options(query, *sequences, p, softmax_scale, is_causal, window_size, use_alibi, alibi_mode)
    with _autocast.disabled(query):
        out, lse = foveal.attention(query, key, value, **options, rng_state=rng_state, return_lse=True)
    lse = _lse.with_empty_rows_high(lse)
    if cu_seqlens_q is not None:
        lse = _padded_lse.from_packed(lse, cu_seqlens_q, max_seqlen_q)
    return out, lse, query, key, value, out


@untraced
def flash_bwd(
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    softmax_lse_: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p: float,
    softmax_scale: float,
    is_causal: bool,
    window_size: int,
    use_alibi: bool,
    alibi_mode: int,
    imp_mode: int,
    rng_state: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills and returns dq, dk and dv. With dropout, give both operators the same `rng_state`."""
    if p != 0 and rng_state is None:
        raise ValueError(f"p is {p}, but rng_state is None; give flash_fwd and flash_bwd the same int64 [2]")
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = _options(query, *sequences, p, softmax_scale, is_causal, window_size, use_alibi, alibi_mode)
    batch = len(query) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    check_axes(softmax_lse_, "softmax_lse_", batch, query.shape[-2], "M")
    lse, rows = _lse.with_empty_rows_low(softmax_lse_), query.shape[-3]
    lse = lse[..., :rows] if cu_seqlens_q is None else _padded_lse.to_packed(lse, cu_seqlens_q, rows)
    return _explicit.backward(
        dout, query, key, value, out, lse=lse, grads=(dq, dk, dv), rng_state=rng_state, **options
    )


def decoder(query: Tensor, key: Tensor, value: Tensor, seq_positions: Tensor, scale: float) -> Tensor:
    """query is [B, 1, H, K] and the caches [B, padding, H or 1, K]. Lane b reads seq_positions[b] keys."""
    _call.check_shapes(Inputs(query, key, value))
    q, (k, v) = _call.with_one_head_axis(query), _call.keys_and_values(key, value)
    with torch.no_grad():
        out = foveal.attention(q, k, v, seqlens_k=seq_positions, scale=scale, causal=True)
    return out.view(*query.shape[:-1], out.shape[-1])


def _options(
    query: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p: float,
    scale: float,
    is_causal: bool,
    window_size: int,
    use_alibi: bool,
    alibi_mode: int,
) -> Options:
    check_axes(query, "query", *(("B", "M") if cu_seqlens_q is None else ("total",)), "H", "K")
    return {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "dropout_p": p,
        "scale": scale,
        "causal": flag(is_causal, "is_causal"),
        "window": (window_size - 1, None) if window_size > 0 else None,
        **_alibi.options(query, use_alibi, alibi_mode),
    }


_SEQUENCES = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k"
_SCORES = "float p, float softmax_scale, bool is_causal, int window_size"
_TAIL = "bool use_alibi, int alibi_mode, int imp_mode, Tensor? rng_state=None"


@functools.cache
def register() -> None:
    # The forward operators decompose into foveal's own, which fake tensors and compilers know.
    for name, kernel, key, schema in (
        (
            "xformers_flash::flash_fwd",
            flash_fwd,
            "CompositeImplicitAutograd",
            f"(Tensor(a) query, Tensor(b) key, Tensor(c) value, {_SEQUENCES}, {_SCORES}, "
            f"bool return_softmax, {_TAIL}) -> (Tensor, Tensor, Tensor(a), Tensor(b), Tensor(c), Tensor)",
        ),
        (
            "xformers_flash::flash_bwd",
            flash_bwd,
            "CompositeExplicitAutograd",
            "(Tensor dout, Tensor query, Tensor key, Tensor value, Tensor out, Tensor softmax_lse_, "
            f"Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, {_SEQUENCES}, {_SCORES}, {_TAIL}) "
            "-> (Tensor(a!), Tensor(b!), Tensor(c!))",
        ),
        (
            "xformers::efficient_attention_forward_decoder",
            decoder,
            "CompositeImplicitAutograd",
            "(Tensor query, Tensor key, Tensor value, Tensor seq_positions, float scale) -> Tensor",
        ),
    ):
        torch.library.define(name, schema)
        torch.library.impl(name, key, kernel)
