"""FlashMask's row indices as a column mask."""

import torch
from torch import Tensor

from foveal.masks._arguments import NO_END, check_causal
from foveal.masks._column_mask import Align, ColumnMask
from foveal.masks._intervals import for_last_tokens


def from_flashmask(
    indices: Tensor, *, causal: bool, align: Align = "top_left", query_length: int | None = None
) -> ColumnMask:
    """Reads FlashMask's `startend_row_indices`, an integer tensor [batch, heads, keys, n].

    Besides what `causal` hides, the entries r0, r1, ... of a key hide it from query i when:

        causal, n = 1        i >= r0
        causal, n = 2        r0 <= i < r1
        not causal, n = 2    i >= r0 or i < r1
        not causal, n = 4    r0 <= i < r1 or r2 <= i < r3

    Indices do not say how many queries they are for, so any call may use the mask. With `query_length`, they
    are read as square, and only that many of the last tokens are queries. Without it, and with int32 and
    n = 4, the mask holds `indices` itself and not a copy.
    """
    check_causal(causal)
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"indices must be an int32 or int64 tensor, not {found}")
    if indices.ndim != 4 or indices.shape[3] not in ((1, 2) if causal else (2, 4)):
        shape = f"[batch, heads, keys, {'1 or 2' if causal else '2 or 4'}]"
        raise ValueError(f"with causal={causal}, indices must be {shape}, not {list(indices.shape)}")
    if indices.dtype == torch.int64:
        indices = indices.clamp(0, NO_END).int()
    mask = ColumnMask(_four_bounds(indices, causal), causal, align)
    return mask if query_length is None else for_last_tokens(mask.hidden.long(), causal, query_length)


def _four_bounds(indices: Tensor, causal: bool) -> Tensor:
    if indices.shape[3] == 4:
        return indices
    r0, r1 = indices[..., :1], indices[..., 1:]
    if causal and indices.shape[3] == 2:
        return torch.cat((r0, r0, indices), dim=3)
    # One kernel makes both constants on the device; copying them from the host would wait for the stream.
    constants = torch.arange(NO_END, -1, -NO_END, dtype=torch.int32, device=indices.device)
    no_end, zero = constants[0].expand_as(r0), constants[1].expand_as(r0)
    return torch.cat((zero, zero if causal else r1, r0, no_end), dim=3)
