"""Turns a layer's mask and the marks of its packed documents into options of `foveal.attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import is_tracing

from foveal.compat.transformers import _documents, _viewers
from foveal.compat.transformers._viewers import Viewers

# The dtype of make_mask's dense masks, where the model allows any. A user's own mask never has it.
OWN_DENSE = torch.int8


class Marks(NamedTuple):
    """What tells a layer's documents apart. At most one of them is given."""

    positions: Tensor | None = None
    boundaries: Tensor | None = None


def with_memory(mask: Tensor, applied: Tensor | None) -> Tensor:
    """Lets the layers of a forward pass share their options. A copy of the mask only costs the work again.

    `applied` is the positions whose documents the mask already tells apart.
    """
    if not torch.compiler.is_compiling():
        mask._foveal_memory = {"applied": applied}  # type: ignore[attr-defined]
    return mask


def mask_options(
    mask: Tensor | None, marks: Marks, batch: int, queries: int, keys: int, device: torch.device
) -> dict[str, Any]:
    """A dense `mask` itself is left to the caller."""
    # A captured graph is replayed with other values in the same tensors.
    memory = None if mask is None or is_tracing(mask) else getattr(mask, "_foveal_memory", None)
    if memory is not None and marks.positions is memory["applied"]:
        marks = Marks(None, marks.boundaries)
    key = None if memory is None else (*map(_identity, marks), batch, queries, keys)
    if memory is not None and memory.get("key") == key:
        return memory["options"]
    if mask is None or (_viewers.is_table(mask) and mask.shape[2] == 0):
        options = _of_plain(mask, marks, batch, queries, keys, device)
    elif _viewers.is_table(mask):
        options = _of_table(_viewers.to_table(mask), marks, queries)
    else:
        options = _of_dense(mask, marks, batch, queries, keys)
    if memory is not None:
        # Holding the marks keeps their ids from being used again.
        memory.update(key=key, marks=marks, options=options)
    return options


def _identity(mark: Tensor | None) -> tuple[int, int]:
    return id(mark), 0 if mark is None or mark.is_inference() else mark._version


def _documents_of(marks: Marks, real: Tensor) -> Viewers:
    if marks.positions is not None:
        return _documents.from_starts(_documents.starts_from_positions(marks.positions, real))
    assert marks.boundaries is not None
    return _documents.from_boundaries(marks.boundaries.to(real.device), real)


def _is_marked(marks: Marks) -> bool:
    return marks.positions is not None or marks.boundaries is not None


def _of_plain(
    mask: Tensor | None, marks: Marks, batch: int, queries: int, keys: int, device: torch.device
) -> dict[str, Any]:
    if not _is_marked(marks):
        return {}
    documents = _documents_of(marks, torch.ones(batch, queries, dtype=torch.bool, device=device))
    # One wait spares an unpacked batch the column mask. With no mask to remember it, each layer would wait.
    if mask is not None and not is_tracing(documents.first) and not documents.first.any():
        return {}
    token = torch.arange(queries - keys, queries, device=device)[None]
    return {"column_mask": documents.of_keys(token).column_mask()}


def _of_table(table: _viewers.Table, marks: Marks, queries: int) -> dict[str, Any]:
    viewers, chunk_start = Viewers(table.first, table.end), table.chunk_start
    if _is_marked(marks):
        own = torch.arange(queries, device=table.first.device)[None]
        token = own if table.token is None else table.token
        own_keys = viewers.of_keys(own - token[:, :1])
        documents = _documents_of(marks, own_keys.first < own_keys.end).of_keys(token)
        viewers = viewers.within(documents)
        if chunk_start is not None:
            restarted = token - (token - documents.first) % table.chunk_size
            chunk_start = restarted.where(documents.first > 0, chunk_start)
    if chunk_start is not None:
        viewers = viewers.within(Viewers(chunk_start, chunk_start + table.chunk_size))
    return {"column_mask": viewers.column_mask()}


def _of_dense(mask: Tensor, marks: Marks, batch: int, queries: int, keys: int) -> dict[str, Any]:
    if not _is_marked(marks):
        return {}
    pairs = mask.expand(batch, -1 if mask.dim() == 4 else 1, queries, keys)[:, 0]
    own = torch.arange(queries, device=mask.device)[None]
    offset, is_self = (0, None) if queries == keys else _find_queries(_visible(pairs))

    def sees(tokens: Tensor) -> Tensor:
        return _visible(pairs.gather(2, (tokens + offset).expand(batch, -1)[..., None])[..., 0])

    real = sees(own) if is_self is None else sees(own) & is_self
    if marks.positions is None or mask.dtype == OWN_DENSE:
        documents = _documents_of(marks, real)
    else:
        # The mask may be a user's. If it hides the token before a start, as in a tree, it knows the positions.
        starts = _documents.starts_from_positions(marks.positions, real)
        knows = (starts & ~sees(_documents.previous_real(real).clamp(min=0))).any(1, keepdim=True)
        documents = _documents.from_starts(starts & ~knows)
    token = torch.arange(keys, device=mask.device)[None] - offset
    return {"column_mask": documents.of_keys(token).column_mask()}


def _visible(entries: Tensor) -> Tensor:
    return entries > torch.finfo(entries.dtype).min / 2 if entries.is_floating_point() else entries.bool()


def _find_queries(visible: Tensor) -> tuple[Tensor, Tensor]:
    """The first query's place among the keys, read from a causal mask's edge, and whether there is an edge."""
    _, queries, keys = visible.shape
    first_viewer = visible.byte().argmax(1)
    on_edge = first_viewer > 0
    places = (torch.arange(keys, device=visible.device) - first_viewer).where(on_edge, keys - queries)
    return places.min().clamp(0, keys - queries), on_edge.any()
