"""The function that transformers calls once a forward pass, for each kind of layer, to make its mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils import is_tracing

from foveal.compat.transformers import _documents, _mask_options, _models, _predicates, _viewers
from foveal.compat.transformers._positions import Queries
from foveal.masks._arguments import NO_END


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | Queries = 0,
    kv_offset: int = 0,
    mask_function: _predicates.Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Tensor | None:
    """A `Table` where the predicate and the model allow it, and otherwise a dense mask.

    Boundaries, and the positions of some models, reach only the layers. The first layer adds their documents.
    """
    q_offset, positions = q_offset if isinstance(q_offset, Queries) else (q_offset, None)
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if (
        positions is not None
        and _documents.can_pack(positions, batch_size, q_length)
        and _models.reads_text(config)
    ):
        ids = _document_ids(
            positions.to(device).expand(batch_size, -1), real, q_offset, kv_offset + kv_length
        )
        if ids is not None:
            packed = masking_utils.packed_sequence_mask_function(ids)
            mask_function, allow_is_bidirectional_skip = masking_utils.and_masks(mask_function, packed), False
    else:
        positions = None
    form = "dense" if config is None else _models.mask_form(type(config))
    keys = torch.arange(kv_length, device=device)[None] + kv_offset
    pattern = None
    if form == "any":
        # use_vmap says that the model added a predicate, whose sequence ids may be a user's.
        runs = _models.blocks_are_runs(config)
        pattern = _predicates.Reader(keys, runs or not use_vmap, runs).read(mask_function)
    if pattern is None:
        dense: Any = masking_utils.eager_mask if form == "additive" else masking_utils.sdpa_mask
        mask = dense(
            *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=allow_is_bidirectional_skip and form != "additive",
            use_vmap=use_vmap,
            device=device,
            **others,
        )
        return None if mask is None else _mask_options.with_memory(mask, positions)

    if real is not None:
        real = real[:, kv_offset : kv_offset + kv_length].bool()
    # A static cache's offset is a tensor.
    ends_align = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    only_causal = mask_function is masking_utils.causal_mask_function and ends_align
    unmasked = mask_function is masking_utils.bidirectional_mask_function and allow_is_bidirectional_skip
    if (only_causal or unmasked) and (real is None or (not is_tracing(real) and real.all())):
        if unmasked and not _models.reads_text(config):
            return None
        return _mask_options.with_memory(_viewers.plain_table(batch_size, only_causal, device), positions)
    return _mask_options.with_memory(_table(pattern, keys, q_offset, real).to_tensor(batch_size), positions)


def _document_ids(
    positions: Tensor, real: Tensor | None, q_offset: int | Tensor, length: int
) -> Tensor | None:
    """One for each of `length` tokens, cached ones included. None if each row is one document."""
    own = torch.arange(positions.shape[1], device=positions.device)
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real[:, own + q_offset].bool()
    starts = _documents.starts_from_positions(positions, real)
    if not is_tracing(starts) and not starts.any():
        return None
    token = torch.arange(length, device=positions.device) - q_offset
    return starts.cumsum(1)[:, token.clamp(0, len(own) - 1)]


def _table(
    pattern: _predicates.Pattern, keys: Tensor, q_offset: int | Tensor, real: Tensor | None
) -> _viewers.Table:
    first, end = ((side - q_offset).clamp(0, NO_END) for side in pattern.viewers)
    if real is not None:
        first, end = _viewers.Viewers(first, end).only(real)
    token = keys - q_offset
    if pattern.chunks is None:
        return _viewers.Table(first, end, token if pattern.causal else None)
    size, left_padding = pattern.chunks
    origin = left_padding[:, None]
    if pattern.document_start is not None:
        origin = origin.maximum(pattern.document_start)
    chunk_start = token - (keys - origin) % size
    return _viewers.Table(first, end, token, chunk_start, torch.full_like(keys, size))
