"""The rule that tells packed documents apart.

`real` is [batch, tokens] and False at padding. Documents are `Viewers`: where each token's starts and ends.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.compat.transformers._viewers import Viewers, same_run
from foveal.masks._arguments import require


def can_pack(positions: Tensor, batch: int, tokens: int) -> bool:
    """Positions on three axes place an image's patches, and may fall within a document."""
    return (
        tokens > 1 and positions.dim() == 2 and positions.shape[1] == tokens and len(positions) in (1, batch)
    )


def previous_real(real: Tensor) -> Tensor:
    """The index of the last real token before each token, or -1."""
    tokens = torch.arange(real.shape[1], device=real.device)
    return pad(tokens.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)


def starts_from_positions(positions: Tensor, real: Tensor) -> Tensor:
    """A document starts where the position falls, or is again the row's lowest.

    A position that skips ahead or repeats starts none: pruned tokens and images leave such positions.
    """
    positions, previous = positions.to(real.device).expand_as(real), previous_real(real)
    lowest = positions.where(real, positions.max()).amin(1, keepdim=True)
    falls = positions < positions.gather(1, previous.clamp(min=0))
    return real & (previous >= 0) & (falls | (positions == lowest))


def from_boundaries(boundaries: Tensor, real: Tensor) -> Viewers:
    """`boundaries` counts through the rows of the batch, with their padding or without it."""
    boundaries = boundaries.long().contiguous()
    total, counted = boundaries[-1:], real.flatten().cumsum(0)
    skips_padding = total == counted[-1:]
    check_total("cu_seq_lens_q", total, skips_padding | (total == real.numel()))
    tokens = torch.arange(real.numel(), device=real.device).where(~skips_padding, counted - 1)
    return same_run(torch.searchsorted(boundaries, tokens, right=True).view(real.shape))


def with_key_boundaries(documents: Viewers, starts_q: Tensor, starts_k: Tensor, queries: int) -> Viewers:
    """Keeps the keys' `documents` if the boundaries are equal. Otherwise `starts_k` counts cached keys."""
    if starts_k.shape != starts_q.shape:
        raise ValueError(
            f"cu_seq_lens_k has {len(starts_k)} entries; it must have {len(starts_q)}, like cu_seq_lens_q"
        )
    (batch, keys), device = documents.first.shape, starts_q.device
    equal = (starts_q == starts_k).all()
    counts_all = (starts_k[-1:] == batch * keys) & (starts_q[-1:] == batch * queries)
    check_total("cu_seq_lens_k", starts_k[-1:], equal | counts_all)
    places = torch.arange(batch * keys, device=device).view(batch, keys)
    after = torch.searchsorted(starts_k.long().contiguous(), places, right=True).clamp(1, len(starts_k) - 1)
    row_start = torch.arange(batch, device=device)[:, None] * queries
    first, end = starts_q[after - 1] - row_start, starts_q[after] - row_start
    return Viewers(documents.first.where(equal, first), documents.end.where(equal, end))


def check_total(name: str, total: Tensor, holds: Tensor) -> None:
    require(holds[None], f"{name} must end at the number of tokens that the layer has in all its rows", total)
