"""The arguments that every generation of FlashAttention shares, restated as foveal's options."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal._runtime import _scalars
from foveal._runtime._tensors import check_tensor
from foveal.compat._axes import check_axes
from foveal.compat._flags import flag
from foveal.compat._numbers import number


def sequences(
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Options:
    """`seqused_k` counts the left padding, and with pages `cu_seqlens_k` gives only lengths."""
    if seqused_q is not None:
        check_axes(seqused_q, "seqused_q", "B")
    if seqused_k is not None:
        check_axes(seqused_k, "seqused_k", "B")
    if page_table is not None and cu_seqlens_k is not None:
        check_axes(cu_seqlens_k, "cu_seqlens_k", "B + 1")
        seqused_k = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        cu_seqlens_k = None
    if leftpad_k is not None and seqused_k is not None:
        check_axes(leftpad_k, "leftpad_k", seqused_k.shape[0])
        seqused_k = seqused_k - leftpad_k
    options = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        # The lengths are only hints, which are not worth the synchronisation of reading a tensor.
        "max_seqlen_q": None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q,
        "max_seqlen_k": None if isinstance(max_seqlen_k, Tensor) else max_seqlen_k,
        "seqlens_q": seqused_q,
        "seqlens_k": seqused_k,
        "starts_k": leftpad_k,
        "page_table": page_table,
    }
    return {name: value for name, value in options.items() if value is not None}


def packed_sequences(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, **others: Tensor | None
) -> Options:
    """For FlashAttention-2, where both sides must be packed."""
    check_tensor(cu_seqlens_q, "cu_seqlens_q")
    check_tensor(cu_seqlens_k, "cu_seqlens_k")
    return sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **others)


def qkv_places(qkv: Tensor, num_heads_q: int | None) -> list[tuple[slice | int, ...]]:
    """The indices of q, k and v in [B, S, 3, H, D], or in [B, S, Hq + 2 * Hk, D] with `num_heads_q`."""
    check_tensor(qkv, "qkv")
    parts: Sequence[slice | int] = 0, 1, 2
    if qkv.dim() != 4 or num_heads_q is None:
        check_axes(qkv, "qkv", "B", "S", 3, "H", "D")
    else:
        queries = _scalars.integer(num_heads_q, "num_heads_q")
        keys, odd = divmod(qkv.shape[2] - queries, 2)
        if odd or keys < 1 or queries < 1:
            raise ValueError(
                f"num_heads_q is {queries}; it must leave k and v equal shares of {qkv.shape[2]} heads"
            )
        parts = slice(queries), slice(queries, -keys), slice(-keys, None)
    return [(slice(None), slice(None), part) for part in parts]


def check_queries(q: Tensor, name: str = "q") -> None:
    check_tensor(q, name)
    if q.is_floating_point() and q.dtype.itemsize == 1:
        raise TypeError(f"{name} has dtype {q.dtype}; here it must be float16, bfloat16 or float32")


def scores(
    scale: float | None,
    causal: bool,
    window_size: Sequence[int | None] | Tensor,
    softcap: float,
    slopes: Tensor | None = None,
) -> Options:
    softcap = number(softcap)
    # Each keyword costs the host time, even one that is None.
    options: Options = {"causal": flag(causal, "causal")}
    if scale is not None:
        options["scale"] = number(scale)
    if (window := _window(window_size)) is not None:
        options["window"] = window
    if softcap is not None and not softcap <= 0:
        options["softcap"] = softcap
    if slopes is not None:
        options["alibi_slopes"] = slopes.detach() if isinstance(slopes, Tensor) else slopes
    return options


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    """FlashAttention indexes the pair and reads each side as an int, so tensors and arrays serve too."""
    sides = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right), -1 for no limit")
    left, right = map(_side, sides)
    return None if left is None and right is None else (left, right)


def _side(side: Any) -> int | None:
    if side is None:
        return None
    if isinstance(side, Tensor) and side.numel() == 1 and not torch.jit.is_tracing():
        side = side.item()
    side = _scalars.integer(side, "a side of window_size")
    return None if side < 0 else side
