"""Puts intervals of queries into a mask's two slots.

A tile is skipped only when all its keys hide it through the same slot. So the first slot always holds
queries before a key, and the second those after it.
"""

import torch
from torch import Tensor

from foveal.masks._arguments import NO_END, check_count
from foveal.masks._column_mask import Align, ColumnMask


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
    keys = end.shape[-1]
    if query_length is not None:
        check_count("query_length", query_length)
        if query_length > keys:
            raise ValueError(f"query_length must be at most the number of keys, {keys}, not {query_length}")
    zeros = torch.zeros_like(end)
    bounds = (zeros + and_by_leading, zeros if first is None else first, end, zeros + NO_END)
    hidden = torch.stack(torch.broadcast_tensors(*bounds), dim=-1)[:, None]
    if query_length is not None:
        hidden = hidden - (keys - query_length)
    align: Align = "top_left" if query_length is None else "bottom_right"
    return ColumnMask(hidden.clamp(0, NO_END).int(), first is None, align)
