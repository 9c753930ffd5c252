"""Masks in which each key is seen by one interval of queries, and transformers' predicates as such masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from foveal.masks._arguments import NO_END
from foveal.masks._runs import runs_of

Predicate = Callable[..., Any]

# transformers makes its predicates as closures. Those of one kind share their code.
_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_WAY_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__
_PACKED = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


class Viewers(NamedTuple):
    """Key j is seen by the queries in [first[b, j], end[b, j]). Both are [batch or 1, keys]."""

    first: Tensor
    end: Tensor

    def within(self, other: "Viewers") -> "Viewers":
        return Viewers(self.first.maximum(other.first), self.end.minimum(other.end))

    def packed(self) -> Tensor:
        """The `hidden` of a `ColumnMask`.

        A plain tensor of four axes is what transformers hands on untouched, checkpoints and moves.
        """
        first, end = torch.broadcast_tensors(self.first.clamp(0, NO_END), self.end.clamp(0, NO_END))
        return torch.stack((torch.zeros_like(first), first, end, torch.full_like(end, NO_END)), -1).int()[
            :, None
        ]


def only_causal(batch: int, device: torch.device | str) -> Tensor:
    """A packed mask of no keys. None would rely on each layer's `is_causal`, which some models get wrong."""
    return torch.empty(batch, 1, 0, 4, dtype=torch.int32, device=device)


def is_packed(mask: Tensor) -> bool:
    """transformers' own masks are bool or floating-point."""
    return mask.dtype == torch.int32 and mask.dim() == 4 and mask.shape[3] == 4


def unpacked(mask: Tensor) -> Viewers:
    return Viewers(mask[:, 0, :, 1], mask[:, 0, :, 2])


def band(keys: Tensor, left: int | None, right: int | None) -> Viewers:
    """A query sees the keys from `left` before its own position to `right` after it. None is no limit."""
    return Viewers(
        torch.zeros_like(keys) if right is None else keys - right,
        torch.full_like(keys, NO_END) if left is None else keys + left + 1,
    )


def same_sequence(sequence_ids: Tensor) -> Viewers:
    runs = runs_of(sequence_ids)
    return Viewers(runs.start, runs.end)


def of_predicate(predicate: Predicate, keys: Tensor) -> Viewers | None:
    """For the keys at these positions, [1, keys]. None if the predicate is of no known kind."""
    if predicate is masking_utils.causal_mask_function:
        return band(keys, None, 0)
    if predicate is masking_utils.bidirectional_mask_function:
        return band(keys, None, None)
    if torch.compiler.is_compiling():
        return None  # It cannot look into a closure.
    code = getattr(predicate, "__code__", None)
    if code is _WINDOW:
        return band(keys, _captured(predicate, "sliding_window") - 1, None)
    if code is _TWO_WAY_WINDOW:
        reach = _captured(predicate, "sliding_window")
        return band(keys, reach, reach)
    if code is _CHUNKS:
        size = _captured(predicate, "chunk_size")
        first = keys - (keys - _captured(predicate, "left_padding")[:, None]) % size
        return Viewers(first, first + size)
    if code is _PACKED:
        first, end = same_sequence(_captured(predicate, "packed_sequence_mask"))
        return Viewers(first[:, keys[0]], end[:, keys[0]])
    if code is not _AND:
        return None
    viewers = band(keys, None, None)
    for part in _captured(predicate, "mask_functions"):
        if (narrower := of_predicate(part, keys)) is None:
            return None
        viewers = viewers.within(narrower)
    return viewers


def _captured(closure: Any, name: str) -> Any:
    return closure.__closure__[closure.__code__.co_freevars.index(name)].cell_contents
