"""Allocates the results and the gradients of an attention call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _native
from foveal._attention._options import LEARNABLE, Options
from foveal._runtime import _dispatch, _tensors


def check_input(value: Tensor, name: str) -> None:
    """Enough for the results to be allocated. The core checks the rest."""
    _tensors.check_tensor(value, name)
    if value.dim() < 3:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; it must be [B, S, H, D], or [total, H, D] if packed"
        )


def new_results(
    q: Tensor,
    v: Tensor,
    out_dtype: torch.dtype | None,
    with_lse: bool,
    stats_size: int,
    out: Tensor | None = None,
) -> tuple[Tensor, Any, Any]:
    """Uninitialised out (unless it is given), lse and stats, with None for those that are not wanted.

    `stats_size` is from `size_of_stats`, or 0 for none.
    """
    try:
        shape, value_size = q.shape, v.shape[-1]
        rows, heads = shape[-3], shape[-2]
    except (AttributeError, IndexError, RuntimeError):
        check_input(q, "q")
        check_input(v, "v")
        raise
    # Slicing and unpacking a shape costs as much as an allocation, so the usual call avoids both.
    if len(shape) == 4 and out is None and out_dtype is None and q.dtype is not torch.float8_e4m3fn:
        return (
            q.new_empty(shape[0], rows, heads, value_size),
            q.new_empty(shape[0], heads, rows, dtype=torch.float32) if with_lse else None,
            q.new_empty(shape[0], heads, rows, stats_size, dtype=torch.float32) if stats_size else None,
        )
    batch = shape[:-3]
    if out is None:
        _tensors.check_result_dtype(out_dtype, "out_dtype", q)
        out = q.new_empty(*batch, rows, heads, value_size, dtype=out_dtype or _tensors.result_dtypes(q)[0])
    lse = q.new_empty(*batch, heads, rows, dtype=torch.float32) if with_lse else None
    stats = q.new_empty(*batch, heads, rows, stats_size, dtype=torch.float32) if stats_size else None
    return out, lse, stats


def size_of_stats(options: Options) -> int:
    return 3 if options.get("return_max") else 2


def has_residual(out: Tensor) -> bool:
    return out.dtype is not torch.float32


def new_residual(out: Tensor) -> Tensor | None:
    """Room for the rounding error of `out`. The backward adds it back to compute an accurate delta."""
    if not has_residual(out):
        return None
    *rows, channels = out.shape
    return out.new_empty(*rows, channels + -channels % _native.residual_alignment, dtype=torch.uint8)


def needs_wide_out(q: Tensor, out_dtype: torch.dtype | None, options: Options) -> bool:
    """Whether the forward must keep a float32 `out` for the backward, and round only the caller's copy.

    A sink's gradient is computed from `out`, and a large sink makes `out` underflow in float16.
    """
    return (
        "sinks" in options
        and q.dtype is torch.float16
        and out_dtype in (None, torch.float16)
        and _dispatch.may_get_gradient(options["sinks"])
    )


def narrowed(results: Any, dtype: torch.dtype) -> Any:
    """`results` is out, or a tuple that starts with it."""
    return (results[0].to(dtype), *results[1:]) if isinstance(results, tuple) else results.to(dtype)


def new_gradient(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def new_gradients(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if options.get("page_table") is not None or k.dtype in _tensors.FP8:
        # The core refuses this backward. Allocating a cache-sized gradient could fail first, and hide why.
        k = v = q.new_empty(0)
    return new_gradient(q, dtype), new_gradient(k, dtype), new_gradient(v, dtype)


def learned(options: Options) -> list[bool]:
    """For each of LEARNABLE, whether it is given and requires grad."""
    return [name in options and options[name].requires_grad for name in LEARNABLE]


def new_option_gradients(options: Options, wanted: Sequence[bool]) -> list[Tensor | None]:
    """For each of LEARNABLE, an uninitialised gradient if it is wanted."""
    return [
        new_gradient(options[name]) if is_wanted else None
        for name, is_wanted in zip(LEARNABLE, wanted, strict=True)
    ]


def tensors_for_planning(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_dtype: torch.dtype | None,
    with_lse: bool,
    with_backward: bool,
    options: Options,
    grad_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> list[tuple[Tensor | None, ...]]:
    """What the forward, and then any backward, would be given. Nothing is initialised."""
    for name, value in (("q", q), ("k", k), ("v", v)):
        check_input(value, name)
    if needs_wide_out(q, out_dtype, options):
        out_dtype = torch.float32
    stats_size = size_of_stats(options) if with_backward or options.get("return_max") else 0
    out, lse, stats = new_results(q, v, out_dtype, with_lse, stats_size, out)
    if not with_backward:
        return [(q, k, v, out, lse, stats, None)]
    grads = *new_gradients(q, k, v, options, grad_dtype), *new_option_gradients(options, learned(options))
    residual = new_residual(out)
    return [(q, k, v, out, lse, stats, residual), (q, k, v, out, None, stats, out, lse, *grads, residual)]
