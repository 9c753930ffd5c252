"""What a workload may add to plain attention: a function, lists of blocks, or a tensor for each score."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from foveal import masks
from foveal._cli.bench.workloads.patterns import Pattern

Function = Callable[..., Tensor]


class Scores(NamedTuple):
    """Those of one sequence. If they are only `planned`, large tensors may be left empty."""

    heads: int
    length: int
    dtype: torch.dtype
    device: str
    planned: bool = False

    def generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(1)


class Variant:
    """Its functions have FlexAttention's signatures, and say what it means even where foveal gets tensors."""

    def mask_mod(self, scores: Scores) -> Function | None:
        return None

    def score_mod(self, scores: Scores) -> Function | None:
        return None

    def options(self, scores: Scores) -> dict[str, Any]:
        return {"mask_mod": self.mask_mod(scores), "score_mod": self.score_mod(scores)}

    def visible_pairs(self, length: int) -> float | None:
        """In one head. None if it has no say in that."""
        return None


@dataclass(frozen=True)
class Neighbourhood(Variant):
    """Each pixel of a square image, in row order, sees a square around it. At an edge the square moves in."""

    side: int

    def mask_mod(self, scores: Scores) -> Function:
        width, reach = round(scores.length**0.5), self.side // 2

        def is_near(own: Tensor, other: Tensor) -> Tensor:
            return (own.clamp(reach, width - 1 - reach) - other).abs() <= reach

        return lambda b, h, i, j: is_near(i // width, j // width) & is_near(i % width, j % width)

    def visible_pairs(self, length: int) -> float:
        return length * self.side**2


@dataclass(frozen=True)
class RandomBlocks(Variant):
    """Each head and block of queries sees one block of keys in `one_in`."""

    size: int
    one_in: int

    def _lists(self, scores: Scores) -> Tensor:
        count = scores.length // self.size
        draws = torch.rand(scores.heads, count, count, generator=scores.generator(), device=scores.device)
        return draws.topk(count // self.one_in).indices

    def mask_mod(self, scores: Scores) -> Function:
        lists = self._lists(scores)
        chosen = lists.new_zeros(*lists.shape[:2], lists.shape[1], dtype=torch.bool).scatter(2, lists, True)
        return lambda b, h, i, j: chosen[h, i // self.size, j // self.size]

    def options(self, scores: Scores) -> dict[str, Any]:
        return {"block_mask": masks.blocks(self._lists(scores)[None], self.size)}

    def visible_pairs(self, length: int) -> float:
        return length**2 / self.one_in


@dataclass(frozen=True)
class RelativeBias(Variant):
    reach: int
    learned: bool = False

    def score_mod(self, scores: Scores) -> Function:
        reach, place = self.reach, {"dtype": scores.dtype, "device": scores.device}
        table = torch.randn(scores.heads, 2 * reach + 1, generator=scores.generator(), **place)  # type: ignore[call-overload]
        table.requires_grad_(self.learned)
        return lambda score, b, h, i, j: score + table[h, (j - i).clamp(-reach, reach) + reach]


@dataclass(frozen=True)
class Tanh(Variant):
    cap: float

    def score_mod(self, scores: Scores) -> Function:
        return lambda score, b, h, i, j: self.cap * torch.tanh(score / self.cap)


@dataclass(frozen=True)
class CausalFunction(Variant):
    """A causal mask, perhaps within `documents`, that is written as a function."""

    documents: Pattern | None = None

    def mask_mod(self, scores: Scores) -> Function:
        if self.documents is None:
            return lambda b, h, i, j: j <= i
        # A document's end serves as its id.
        ids = self.documents.bounds(scores.length, scores.device)[1].long()
        return lambda b, h, i, j: (j <= i) & (ids[i] == ids[j])

    def visible_pairs(self, length: int) -> float:
        return length**2 / 2 if self.documents is None else sum(map(len, self.documents.viewers(length)))


@dataclass(frozen=True)
class DenseBias(Variant):
    """Standard normal, and shared by the batch. `axes` are in the order in which they lie in memory."""

    axes: Literal["HQK", "QKH", "HK"] = "HQK"
    fp32: bool = False
    learned: bool = False

    def values(self, scores: Scores) -> Tensor:
        """[1, H, S or 1, S]"""
        shape = [scores.heads if axis == "H" else scores.length for axis in self.axes]
        stored = torch.empty(shape, dtype=torch.float32 if self.fp32 else scores.dtype, device=scores.device)
        if not scores.planned:
            stored.normal_(generator=scores.generator())
        by_head = stored.movedim(self.axes.index("H"), 0)
        return (by_head if "Q" in self.axes else by_head[:, None])[None]

    def score_mod(self, scores: Scores) -> Function:
        bias = self.values(scores)[0].expand(-1, scores.length, -1)
        return lambda score, b, h, i, j: score + bias[h, i, j]

    def options(self, scores: Scores) -> dict[str, Any]:
        return {"bias": self.values(scores).requires_grad_(self.learned)}


@dataclass(frozen=True)
class RandomMask(Variant):
    """Half visible, and shared by the batch. FLOPs count every pair, since no tile is hidden."""

    by_query: bool

    def _values(self, scores: Scores) -> Tensor:
        new = functools.partial(torch.empty, dtype=torch.bool, device=scores.device)
        mask = new(scores.heads, scores.length if self.by_query else 1, scores.length)
        return mask if scores.planned else mask.bernoulli_(generator=scores.generator())

    def mask_mod(self, scores: Scores) -> Function:
        mask = self._values(scores).expand(-1, scores.length, -1)
        return lambda b, h, i, j: mask[h, i, j]

    def options(self, scores: Scores) -> dict[str, Any]:
        return {"mask": self._values(scores)}
