"""Sparse attention as in MiniMax M3, whose indexer chooses each query's blocks of keys: `block_indices`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveal import masks
from foveal.compat.transformers._names import is_foveal
from foveal.masks._arguments import check_indices
from foveal.masks._blocks import CELL

# The keyword by which a layer's running count of real tokens reaches its attention.
_COUNTS = "foveal_token_counts"


def keep_the_padding(module: ModuleType) -> None:
    """In transformers 5.27 a sparse layer gets its padding as counts, and gives attention no mask at all."""
    if hasattr(module, "MiniMaxM3VLAttention") and hasattr(module, "create_compression_mask"):
        module.MiniMaxM3VLAttention.forward = _passing_counts(module.MiniMaxM3VLAttention.forward)


def _passing_counts(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def with_counts(
        self: Any,
        hidden_states: Any,
        position_embeddings: Any,
        attention_mask: Any,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        if self.indexer is not None and is_foveal(self.config):
            keywords[_COUNTS] = attention_mask
        return forward(self, hidden_states, position_embeddings, attention_mask, *rest, **keywords)

    return with_counts


def dropped_mask(layer: Any, keywords: dict[str, Any], q: Tensor, k: Tensor) -> Tensor:
    """bool [B, 1, Sq, Sk]: the real keys up to each query. The indexer has just made a larger tensor."""
    if (counts := keywords.get(_COUNTS)) is None:
        raise ValueError(
            f"{type(layer).__name__} passed block_indices with no mask, so its padding is unknown; choose "
            "foveal by attn_implementation or set_attn_implementation, and leave the model causal"
        )
    # A static cache's unused slots come first in the counts, as negative ones.
    unused, is_real = -counts[:, :1], counts.diff() > 0
    slots = is_real.shape[1]
    key = torch.arange(k.shape[1], device=counts.device) + unused
    query = torch.arange(slots - q.shape[1], slots, device=counts.device)[:, None]
    return (is_real.gather(1, key.clamp(max=slots - 1))[:, None] & (key[:, None] <= query))[:, None]


def block_options(layer: Any, indices: Tensor, q: Tensor, k: Tensor) -> dict[str, Any]:
    size = getattr(getattr(layer, "indexer", None), "block_size", None)
    if size is None:
        raise ValueError(
            f"{type(layer).__name__} got block_indices, but has no indexer to say how large a block is"
        )
    check_indices("block_indices", indices)
    batch, queries, heads, _ = q.shape
    if indices.dim() != 4 or indices.shape[::2] != (batch, queries) or heads % max(indices.shape[1], 1):
        raise ValueError(
            f"block_indices has shape {list(indices.shape)}; it must be [{batch}, a divisor of {heads}, "
            f"{queries}, n], with n blocks for each query"
        )
    if size % CELL == 0 and indices.shape[1] in (1, k.shape[2]):
        return {"block_mask": masks.blocks(indices, (1, size))}
    # The kernels walk no such lists, so each pair looks its block up. A last column takes the stray entries.
    blocks, group = (k.shape[1] + size - 1) // size, heads // indices.shape[1]
    chosen = indices.new_zeros(*indices.shape[:3], blocks + 1, dtype=torch.bool)
    chosen = chosen.scatter(3, indices.long().clamp(max=blocks).where(indices >= 0, blocks), True)
    return {"mask_mod": lambda b, h, i, j: chosen[b, h // group, i, j // size]}
