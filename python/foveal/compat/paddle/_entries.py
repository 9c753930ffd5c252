"""The five kinds of call, which the functions and the kernel-level entries share."""

from typing import Any

from foveal.compat._flags import flag
from foveal.compat.paddle._call import Call, Dropout, Sequences, checked, version
from foveal.compat.paddle._framework import Framework, Tensor

DENSE = "[B, S, H, D]"

_NO_END = 2**31 - 1
_BLOCK = 128


def dense(inputs: dict[str, Tensor], dropout: Dropout, attn_mask: Tensor = None, **options: Any) -> Call:
    """Of q, k and v, or of qkv."""
    framework = checked(inputs, "[B, S, Hq / Hk + 2, Hk, D]" if len(inputs) == 1 else DENSE)
    chosen = version(framework) if attn_mask is None else 2
    return Call(framework, [*inputs.values()], dropout, attn_mask=attn_mask, version=chosen, **options)


def varlen(inputs: dict[str, Tensor], sequences: Sequences, dropout: Dropout, **options: Any) -> Call:
    """Of q, k and v, or of qkv."""
    framework = checked(inputs, "[total, Hq / Hk + 2, Hk, D]" if len(inputs) == 1 else "[total, H, D]")
    return Call(framework, [*inputs.values()], dropout, sequences=sequences, **options)


def flashmask(
    inputs: dict[str, Tensor],
    indices: Tensor,
    dropout: Dropout,
    *,
    causal: bool,
    window: tuple[int, int] | None = None,
    block_mask: Tensor = None,
    scale: float | None = None,
) -> Call:
    """With row indices or a window."""
    framework = checked(inputs, DENSE)
    q, k, _ = inputs.values()
    causal = flag(causal, "causal")
    chosen = version(framework, deterministic_means_2=q.shape[3] > 128)
    if window is not None and min(window) < 0:
        # A negative side moves the window off the diagonal, which only indices can say.
        keys = framework.ops.arange(k.shape[1], device=k.device).reshape([1, 1, -1, 1])
        if chosen == 3:
            keys = keys - (k.shape[1] - q.shape[1])
        ends = [keys + window[0] + 1] if causal else [keys + window[0] + 1, keys - window[1]]
        indices, window = framework.ops.concat(ends, 3), None
    options: dict[str, Any] = {"window": window, "scale": scale}
    if window is None:
        options["column_mask"] = _hidden(framework, indices, k, causal)
    if block_mask is not None:
        options["mask"] = _by_element(framework, block_mask, q, k)
    return Call(framework, [*inputs.values()], dropout, causal=causal, version=chosen, **options)


def _hidden(framework: Framework, indices: Tensor, k: Tensor, causal: bool) -> Tensor:
    """As `foveal.masks.from_flashmask`, which needs PyTorch."""
    ops = framework.ops
    framework.check_tensor(indices, "startend_row_indices")
    if indices.dtype not in (ops.int32, ops.int64):
        raise TypeError(f"startend_row_indices has dtype {indices.dtype}; it must be int32 or int64")
    counts = (1, 2) if causal else (2, 4)
    if indices.ndim != 4 or indices.shape[2] != k.shape[1] or indices.shape[3] not in counts:
        raise ValueError(
            f"startend_row_indices has shape {list(indices.shape)}; with causal={causal} it must be "
            f"[B, heads, {k.shape[1]}, {counts[0]} or {counts[1]}]"
        )
    if indices.shape[3] == 4:
        return indices
    first = indices[..., :1]
    zero, no_end = ops.zeros_like(first), ops.full_like(first, _NO_END)
    if not causal:
        return ops.concat([zero, indices[..., 1:], first, no_end], 3)
    return ops.concat([zero, zero, first, no_end] if indices.shape[3] == 1 else [zero, zero, indices], 3)


def _by_element(framework: Framework, block_mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    framework.check_tensor(block_mask, "block_mask")
    (_, queries, heads, _), keys = q.shape, k.shape[1]
    blocks = [-(-queries // _BLOCK), -(-keys // _BLOCK)]
    if (
        block_mask.ndim != 4
        or list(block_mask.shape)[2:] != blocks
        or not block_mask.shape[1]
        or heads % block_mask.shape[1]
    ):
        raise ValueError(
            f"block_mask has shape {list(block_mask.shape)}; it must be [B, a divisor of {heads}, "
            f"{blocks[0]}, {blocks[1]}]"
        )
    visible = block_mask != 0
    mask_heads = block_mask.shape[1]
    for axis, size, step in ((1, heads, heads // mask_heads), (2, queries, _BLOCK), (3, keys, _BLOCK)):
        if visible.shape[axis] > 1:
            visible = visible[(slice(None),) * axis + (framework.ops.arange(size, device=q.device) // step,)]
    return visible
