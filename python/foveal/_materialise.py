"""The probabilities and the dropout mask that the fused kernels never store. They take quadratic memory.

Both are read out of the ordinary forward pass, with blocks of an identity matrix for values. So they agree
with it on every back end, and on a GPU the probabilities have the precision of q's dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _calls, _explicit
from foveal._calls import Options

# Keys read out by one pass. It is fixed, so that no length costs a compile.
_BLOCK = 128


def probabilities(q: Tensor, k: Tensor, **options: Any) -> Tensor:
    """float32 [B, Hq, Sq, Sk], before dropout, for the options of `_explicit.forward`. Not differentiable.

    Positions count from each sequence's start, and padding is 0. On a packed side the size is that of the
    longest sequence, or `max_seqlen_*` if that is more; finding it synchronises.
    """
    _calls.check_input(q, "q")
    _calls.check_input(k, "k")
    options = {name: value for name, value in options.items() if value is not None}
    options.update(dropout_p=0.0, rng_state=None)
    packed_queries, packed_keys = "cu_seqlens_q" in options, "cu_seqlens_k" in options
    key_starts, key_lengths = _spans(options, "k")
    keys = _longest(key_lengths, options.get("max_seqlen_k", 0)) if packed_keys else k.shape[-3]

    weights = _weights_by_slot(q, k, keys, options)
    if packed_queries:
        starts, lengths = _spans(options, "q")
        position = torch.arange(_longest(lengths, options.get("max_seqlen_q", 0)), device=q.device)
        padding_row = weights.new_zeros(1, *weights.shape[1:])
        rows = torch.where(position < lengths[:, None], starts[:, None] + position, len(weights))
        weights = torch.cat([weights, padding_row])[rows]
    if packed_keys or "starts_k" in options:
        slots = (key_starts[:, None] + torch.arange(keys, device=q.device)) % max(keys, 1)
        weights = weights.gather(-1, slots.view(*weights.shape[:-3], 1, 1, keys).expand(weights.shape))
    return weights.transpose(-2, -3).contiguous()


def keep_mask(
    shape: Sequence[int], dropout_p: float, rng_state: Tensor | tuple[int, int], device: torch.device | str
) -> Tensor:
    """bool of `shape`, [B, Hq, Sq, Sk]: True where dropout keeps a probability, with any other options."""
    if len(shape) != 4:
        raise ValueError(f"shape is {list(shape)}; it must be [B, Hq, Sq, Sk]")
    batch, heads, queries, keys = shape
    # Equal scores, so that only dropout can make a weight 0.
    q = torch.zeros(batch, queries, heads, 64, dtype=torch.bfloat16, device=device)
    k = q.new_zeros(batch, keys, 1, 64)
    weights = _weights_by_slot(q, k, keys, {"dropout_p": dropout_p, "rng_state": rng_state})
    return (weights > 0).transpose(1, 2).contiguous()


def _weights_by_slot(q: Tensor, k: Tensor, slots: int, options: Options) -> Tensor:
    """Like the output, with `slots` channels: channel c has the weight of the key in row c modulo `slots`.

    The keys of a sequence that is no longer than that have a slot each, wherever it starts.
    """
    slot = torch.arange(k.shape[-3], device=k.device) % max(slots, 1)
    channel = torch.arange(_BLOCK, device=k.device)
    weights = q.new_empty(*q.shape[:-1], slots, dtype=torch.float32)
    for first in range(0, max(slots, 1), _BLOCK):
        v = (slot[:, None, None] == first + channel).to(k.dtype).expand(*k.shape[:-1], _BLOCK)
        out, _, _ = _explicit.forward(q, k, v, out_dtype=torch.float32, **options)
        weights[..., first : first + _BLOCK] = out[..., : slots - first]
    return weights


def _spans(options: Options, side: str) -> tuple[Any, Any]:
    """[B] starts and lengths. A padded side's may be 0 and None."""
    skipped = options.get(f"starts_{side}", 0)
    lengths = options.get(f"seqlens_{side}")
    boundaries = options.get(f"cu_seqlens_{side}")
    if boundaries is None:
        return skipped, lengths
    starts = boundaries[:-1] + skipped
    return starts, boundaries[1:] - starts if lengths is None else lengths


def _longest(lengths: Tensor, least: int) -> int:
    return max([least, *lengths.tolist()])
