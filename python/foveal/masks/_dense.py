"""A dense boolean mask as a column mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal.masks._arguments import NO_END, as_tensor, check_causal
from foveal.masks._column_mask import Align, ColumnMask


def from_dense(
    mask: Tensor | Sequence[Sequence[bool]], *, causal: bool = False, align: Align = "top_left"
) -> ColumnMask:
    """Converts a bool mask [[batch,] [heads,] queries, keys] in which True is visible.

    Each key may be hidden from at most two runs of queries. With `causal`, the mask must hide all that a
    causal one with this `align` does, and those entries count towards neither run. A single row serves every
    query.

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
    return ColumnMask(bounds.masked_fill(bounds >= queries, NO_END).int(), causal, align)


def _first_changes(columns: Tensor, count: int) -> Tensor:
    """Where each column changes between visible and hidden; queries + 1 for changes that never come."""
    padded = torch.nn.functional.pad(columns, (1, 1), value=True)
    changes = (padded[..., 1:] != padded[..., :-1]).cumsum(3, dtype=torch.int32).contiguous()
    ordinals = torch.arange(1, count + 1, dtype=torch.int32, device=columns.device)
    return torch.searchsorted(changes, ordinals.repeat(*columns.shape[:3], 1))


def _refuse(at_fault: Tensor, fault: str) -> None:
    if torch.compiler.is_compiling() or (at_fault.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(~at_fault.any(), f"a column of mask {fault}")
    elif at_fault.any():
        batch, head, key = at_fault.nonzero()[0].tolist()
        place = f" (batch {batch}, head {head})" if at_fault.shape[:2] != (1, 1) else ""
        raise ValueError(f"column {key} of mask{place} {fault}")
