"""Restates transformers' mask predicates as `Viewers`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from foveal._torch._closures import captured
from foveal.compat.transformers._viewers import Viewers, band, same_run
from foveal.masks._runs import returning

Predicate = Callable[..., Any]

# transformers makes its predicates as closures. Those of one kind share their code.
_AND = masking_utils.and_masks().__code__
_OR = masking_utils.or_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_WAY_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__
_BLOCKS = masking_utils.blockwise_overlay(torch.empty(0)).__code__
_PACKED = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__
# transformers 5.17 does not have this one.
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_REMAPPED = _remap(None, None).__code__ if _remap else None


class Pattern(NamedTuple):
    """Chunks, as (size, left padding), are kept apart because each packed document starts them again.

    `document_start` is where each key's document starts, if the predicate tells documents apart.
    """

    viewers: Viewers
    causal: bool = False
    chunks: tuple[int, Tensor] | None = None
    document_start: Tensor | None = None


class Reader(NamedTuple):
    """Reads predicates for the keys at these positions, [1, keys].

    The flags say which ids are known to come in runs. Others have to be looked at, which tracing forbids.
    """

    keys: Tensor
    sequences_are_runs: bool
    blocks_are_runs: bool

    def read(self, predicate: Predicate) -> Pattern | None:
        """None if the predicate is of no known kind, or may show a key to several intervals of queries."""
        if predicate is masking_utils.causal_mask_function:
            return Pattern(band(self.keys, None, 0), causal=True)
        if predicate is masking_utils.bidirectional_mask_function:
            return Pattern(band(self.keys, None, None))
        code = getattr(predicate, "__code__", None)
        if code is None:
            return None
        if code is _WINDOW:
            return Pattern(band(self.keys, captured(predicate, "sliding_window") - 1, None))
        if code is _TWO_WAY_WINDOW:
            reach = captured(predicate, "sliding_window")
            return Pattern(band(self.keys, reach, reach))
        if code is _CHUNKS:
            chunks = captured(predicate, "chunk_size"), captured(predicate, "left_padding")
            return Pattern(band(self.keys, None, None), chunks=chunks)
        if code is _PACKED:
            ids = captured(predicate, "packed_sequence_mask").to(self.keys.device)
            if not (self.sequences_are_runs or _none(returning(ids))):
                return None
            documents = same_run(ids).of_keys(self.keys)
            return Pattern(documents, document_start=documents.first)
        if code is _BLOCKS:
            ids = captured(predicate, "block_sequence_ids").to(self.keys.device)
            if not (self.blocks_are_runs or _none(returning(ids) & (ids >= 0))):
                return None
            return Pattern(same_run(ids).only(ids >= 0).of_keys(self.keys))
        if code is _REMAPPED:
            # It counts from each document's start, which matters only to chunks.
            return self.read(captured(predicate, "mask_function"))
        if code is _AND or code is _OR:
            return self._combine(captured(predicate, "mask_functions"), code is _OR)
        return None

    def _combine(self, predicates: tuple[Predicate, ...], union: bool) -> Pattern | None:
        whole = None
        for predicate in predicates:
            part = self.read(predicate)
            if part is None or (union and part.chunks is not None):
                return None
            if whole is None:
                whole = part
            elif whole.chunks is not None and part.chunks is not None:
                return None
            else:
                viewers = whole.viewers.joined(part.viewers) if union else whole.viewers.within(part.viewers)
                start = whole.document_start if part.document_start is None else part.document_start
                whole = Pattern(viewers, whole.causal or part.causal, whole.chunks or part.chunks, start)
        return whole


def _none(marks: Tensor) -> bool:
    return not is_tracing(marks) and not marks.any()
