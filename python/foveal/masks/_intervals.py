"""Puts intervals of queries into a mask's two slots.

A tile is skipped only when all its keys hide it through the same slot. So the first slot always holds
queries before a key, and the second those after it.
"""

import torch
from torch import Tensor

from foveal.masks._arguments import NO_END, check_query_length
from foveal.masks._column_mask import ColumnMask


def seen_by(
    first: Tensor | None,
    end: Tensor,
    *,
    and_by_leading: Tensor | int = 0,
    query_length: int | None = None,
) -> ColumnMask:
    """Each key is seen by the queries in [first, end) and [0, and_by_leading).

    Tensors broadcast to [batch, keys]. With no `first`, the mask is causal. With `query_length`, only that
    many of the last tokens are queries.
    """
    zeros = torch.zeros_like(end)
    bounds = (zeros + and_by_leading, zeros if first is None else first, end, zeros + NO_END)
    hidden = torch.stack(torch.broadcast_tensors(*bounds), dim=-1)[:, None]
    if query_length is None:
        return ColumnMask(hidden.clamp(0, NO_END).int(), first is None, "top_left", "square")
    return for_last_tokens(hidden, first is None, query_length)


def for_last_tokens(hidden: Tensor, causal: bool, query_length: int) -> ColumnMask:
    """`hidden` is int64, and was written for a query at every key."""
    keys = hidden.shape[2]
    check_query_length(query_length, keys, "keys")
    moved = (hidden - (keys - query_length)).clamp(0, NO_END).int()
    return ColumnMask(moved, causal, "bottom_right", query_length)
