"""What a benchmarked call computes: its shapes, its mask and the arithmetic that they stand for."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKWARD_TO_FORWARD_FLOPS = 2.5


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Self-attention over [B,S,H,D] tensors, or over [total,H,D] tensors if packed."""

    lengths: tuple[int, ...]  # one for each sequence; all equal unless packed
    heads: int
    kv_heads: int
    head_size: int
    packed: bool = False
    causal: bool = False
    window: int | None = None  # keys that a causal query sees, its own included
    deterministic: bool = False
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    def cu_seqlens(self) -> Tensor:
        return torch.tensor(self.starts, dtype=torch.int32, device=self.device)

    def shape(self, heads: int) -> tuple[int, ...]:
        rows = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        return (*rows, heads, self.head_size)

    def inputs(self) -> Inputs:
        """Standard normal, and the same on every call."""
        generator = torch.Generator(self.device).manual_seed(0)
        return Inputs._make(
            torch.randn(self.shape(heads), generator=generator, dtype=self.dtype, device=self.device)
            for heads in (self.heads, self.kv_heads, self.kv_heads, self.heads)
        )

    def options(self) -> dict[str, Any]:
        """Keyword arguments of `foveal.attention`."""
        options: dict[str, Any] = {"causal": self.causal, "deterministic": self.deterministic}
        if self.window is not None:
            options["window"] = (self.window - 1, 0)
        if self.packed:
            options["cu_seqlens_q"] = options["cu_seqlens_k"] = self.cu_seqlens()
            options["max_seqlen_q"] = options["max_seqlen_k"] = max(self.lengths)
        return options

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether a query sees a key of its own sequence, from their positions."""
        if self.window is not None:
            return (key <= query) & (key > query - self.window)
        return key <= query if self.causal else key >= 0

    def flops(self, phase: str) -> float:
        forward = 4 * self.head_size * self.heads * sum(map(self._visible_pairs, self.lengths))
        return forward * BACKWARD_TO_FORWARD_FLOPS if phase == "bwd" else forward

    def _visible_pairs(self, length: int) -> float:
        if not self.causal:
            return length**2
        if self.window is None and not self.packed:
            return length**2 / 2  # the convention of published figures, which leaves out half the diagonal
        keys = min(self.window or length, length)
        return keys * length - keys * (keys - 1) / 2


def ragged_lengths(total: int, mean: float, shortest: int = 16) -> tuple[int, ...]:
    """Lengths of `shortest` plus an exponential variable, in a seeded order, that sum to `total`.

    The sample is stratified. Among so few plain draws, luck would move the mean by a tenth or more.
    """
    count = round(total / (shortest + mean))
    quantiles = [-math.log((index + 0.5) / count) for index in range(count)]
    scale = (total - count * shortest) / sum(quantiles)
    lengths = [shortest + int(scale * quantile) for quantile in quantiles]
    lengths[0] += total - sum(lengths)
    random.Random(0).shuffle(lengths)
    return tuple(lengths)
