"""A dense boolean mask as a column mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal import _torch
from foveal.masks._arguments import NO_END, as_tensor, check_causal, check_count, check_query_length
from foveal.masks._column_mask import Align, ColumnMask, QueryLength


def from_dense(
    mask: Tensor | Sequence[Sequence[bool]],
    *,
    causal: bool = False,
    align: Align = "top_left",
    query_length: int | None = None,
) -> ColumnMask:
    """Converts a bool mask [[batch,] [heads,] queries, keys] in which True is visible.

    Each key may be hidden from at most two runs of queries. With `causal`, the mask must hide all that a
    causal one with this `align` does, and those entries count towards neither run. A single row serves every
    query. With `query_length`, only that many of the last rows are kept, and `align` is "bottom_right".

    A refusal names the first column at fault, so this waits for the mask's device. Under torch.compile or
    CUDA graph capture it does not wait, and a refusal is a failed assertion.
    """
    check_causal(causal)
    visible = as_tensor("mask", mask)
    if visible.dtype != torch.bool:
        raise TypeError(f"mask must hold bools, with True for visible, not {visible.dtype}")
    if not 2 <= visible.ndim <= 4:
        raise ValueError(f"mask must be [[batch,] [heads,] queries, keys], not {list(visible.shape)}")
    columns = visible[(None,) * (4 - visible.ndim)].mT
    if query_length is not None:
        columns, align = _last_rows(columns, query_length), "bottom_right"
    keys, queries = columns.shape[2:]
    diagonal = torch.arange(keys, device=columns.device) - (keys - queries if align == "bottom_right" else 0)
    if causal:
        too_early = torch.arange(queries, device=columns.device) < diagonal[:, None]
        _refuse((columns & too_early).any(3), f"is visible above the {align} diagonal, though causal=True")
        columns = columns | too_early
    begin, end, later_begin, later_end, third_begin = _first_changes(columns, 5).unbind(3)
    advice = "" if causal else "causal=True allows one more above the diagonal, and "
    _refuse(
        third_begin <= queries,
        f"is hidden from more than two runs of queries; {advice}attention(mask=...) takes any pattern",
    )
    # A tile is skipped only when all its keys hide it through the same slot. So a lone run after its key
    # takes the second slot, and a run of all queries takes both.
    alone = later_begin > queries
    in_second = alone & ((end == queries) | ((begin > diagonal) & (begin > 0)))
    in_first = ~in_second | (begin == 0)
    run, later_run = torch.stack((begin, end), dim=3), torch.stack((later_begin, later_end), dim=3)
    slots = (run.where(in_first[..., None], NO_END), run.where(in_second[..., None], later_run))
    bounds = torch.cat(slots, dim=3)
    # A run that reaches the last row has no end, so that one row can stand for all.
    hidden = bounds.masked_fill(bounds >= queries, NO_END).int()
    built_for: QueryLength = query_length
    if query_length is None and queries != 1:
        built_for = "square" if queries == keys else queries
    return ColumnMask(hidden, causal, align, built_for)


def _last_rows(columns: Tensor, count: int) -> Tensor:
    rows = columns.shape[3]
    if rows == 1:
        check_count("query_length", count)
        return columns.expand(-1, -1, -1, count)
    check_query_length(count, rows, "rows of mask")
    return columns[..., rows - count :]


def _first_changes(columns: Tensor, count: int) -> Tensor:
    """Where each column changes between visible and hidden; queries + 1 for changes that never come."""
    padded = torch.nn.functional.pad(columns, (1, 1), value=True)
    changes = (padded[..., 1:] != padded[..., :-1]).cumsum(3, dtype=torch.int32).contiguous()
    ordinals = torch.arange(1, count + 1, dtype=torch.int32, device=columns.device)
    return torch.searchsorted(changes, ordinals.repeat(*columns.shape[:3], 1))


def _refuse(at_fault: Tensor, fault: str) -> None:
    if torch.compiler.is_compiling() or (at_fault.is_cuda and torch.cuda.is_current_stream_capturing()):
        _torch.assert_async(~at_fault.any(), f"a column of mask {fault}")
    elif at_fault.any():
        batch, head, key = at_fault.nonzero()[0].tolist()
        place = f" (batch {batch}, head {head})" if at_fault.shape[:2] != (1, 1) else ""
        raise ValueError(f"column {key} of mask{place} {fault}")
