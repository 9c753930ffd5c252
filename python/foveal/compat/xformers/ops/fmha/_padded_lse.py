"""The two layouts of the LSE of packed sequences: [H, total], and [sequences, H, width] padded with +inf."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad


def from_packed(lse: Tensor, boundaries: Tensor, width: int) -> Tensor:
    rows = boundaries[:-1, None] + torch.arange(width, device=lse.device)
    total = lse.shape[1]
    rows = rows.where(rows < boundaries[1:, None], total).clamp(0, total)
    return pad(lse, (0, 1), value=math.inf)[:, rows].transpose(0, 1).contiguous()


def to_packed(lse: Tensor, boundaries: Tensor, total: int) -> Tensor:
    """A row that `lse` is too narrow for gets NaN, which matters only if a sequence uses it."""
    rows = torch.arange(total, device=lse.device)
    sequences = torch.searchsorted(boundaries[1:-1].contiguous(), rows, right=True)
    positions = (rows - boundaries[sequences]).clamp(0, lse.shape[2])
    return pad(lse, (0, 1), value=math.nan).transpose(0, 1)[:, sequences, positions]
