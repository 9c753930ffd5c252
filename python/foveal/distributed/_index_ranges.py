"""The core's check of index values, on the device.

The ring divides indices by the number of ranks. A length of -1, or an end just past the last row, then rounds
to one that the core accepts.
"""

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal.distributed._stripes import Number


def in_range(options: Options, length: int, with_backward: bool) -> Tensor | None:
    """Whether the CPU would accept the whole call's indices, as a bool tensor. None if there are none."""
    faults = _faults("q", options, length, True) + _faults("k", options, length, with_backward)
    return ~torch.cat(faults).any() if faults else None


def _faults(side: str, options: Options, length: int, must_be_apart: bool) -> list[Tensor]:
    boundaries, starts, lengths = (
        options[name].long() if (name := f"{stem}_{side}") in options else None
        for stem in ("cu_seqlens", "starts", "seqlens")
    )
    # Each of these must be from 0 to `length`, which also rules out overflow among them.
    counts = [x for x in (boundaries, starts, lengths) if x is not None]
    if not counts:
        return []
    start: Number = 0 if boundaries is None else boundaries[:-1]
    start = start if starts is None else start + starts
    end: Number = start + lengths if lengths is not None else length if boundaries is None else boundaries[1:]
    used = end - start
    counts += [used, end] if isinstance(end, Tensor) else [used]
    together = torch.cat(counts)
    faults = [together != together.clamp(0, length)]
    if boundaries is not None and side == "k" and "column_mask" in options:
        faults.append(used > options["column_mask"].shape[2])
    if boundaries is not None and lengths is not None and must_be_apart:
        faults.append(start[1:] < end[:-1])
    return faults
