"""The masks of the `mask` cases. In each, a key is seen by one run of queries."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


class Pattern(ABC):
    causal: ClassVar[bool] = True

    @abstractmethod
    def viewers(self, length: int) -> Iterator[range]:
        """For each key in turn, the queries that see it."""

    def bounds(self, length: int, device: str) -> Tensor:
        """[2, keys]: the first query that sees each key, and the one after the last."""
        runs = list(self.viewers(length))
        bounds = [[run.start for run in runs], [run.stop for run in runs]]
        return torch.tensor(bounds, dtype=torch.int32, device=device)

    def flashmask_indices(self, length: int, device: str) -> Tensor:
        first, end = self.bounds(length, device)
        return torch.stack((end,) if self.causal else (end, first), dim=-1)[None, None]


@dataclass(frozen=True)
class _Documents(Pattern):
    lengths: tuple[int, ...]

    def viewers(self, length: int) -> Iterator[range]:
        for start, end in itertools.pairwise([0, *itertools.accumulate(self.lengths)]):
            fifths = [start + (end - start) * count // 5 for count in range(6)]
            yield from (self._viewers_of(key, fifths) for key in range(start, end))

    @abstractmethod
    def _viewers_of(self, key: int, fifths: list[int]) -> range:
        """`fifths` runs from the start of the key's document to its end."""


class CausalDocuments(_Documents):
    def _viewers_of(self, key: int, fifths: list[int]) -> range:
        return range(key, fifths[5])


class SharedQuestions(_Documents):
    """Two fifths of a document are a question, and each later fifth an answer that no other answer sees."""

    def _viewers_of(self, key: int, fifths: list[int]) -> range:
        return range(key, fifths[5] if key < fifths[2] else min(end for end in fifths if end > key))


class PrefixDocuments(_Documents):
    """The first two fifths of a document are two-way, and the rest is causal."""

    causal = False

    def _viewers_of(self, key: int, fifths: list[int]) -> range:
        return range(fifths[0] if key < fifths[2] else key, fifths[5])


@dataclass(frozen=True)
class SinkWindow(Pattern):
    sinks: int
    window: int  # keys, the query's own included

    def viewers(self, length: int) -> Iterator[range]:
        for key in range(length):
            yield range(key, length if key < self.sinks else min(key + self.window, length))
