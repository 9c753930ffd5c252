"""Where the sequences of a block bias lie along one side's rows, on the device and again on the host."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from foveal.compat._flags import flag

Device: TypeAlias = torch.device | str | None
_Record = TypeVar("_Record")


def moved(record: _Record, device: Device) -> _Record:
    """A copy of a dataclass with its tensors on `device`. Fields that held one object still do."""
    fields: Any = vars(record)
    copies = {
        id(value): value.to(device) for value in fields.values() if isinstance(value, (Tensor, _SeqLenInfo))
    }
    result = object.__new__(type(record))
    vars(result).update({name: copies.get(id(value), value) for name, value in fields.items()})
    return result


def counts(values: Iterable[int], name: str, size: int | None = None) -> list[int]:
    numbers = [operator.index(value) for value in values]
    if size is not None and len(numbers) != size:
        raise ValueError(f"{name} has {len(numbers)} entries; it must have {size}")
    if min(numbers, default=0) < 0:
        raise ValueError(f"{name} holds {min(numbers)}; it must hold no negative number")
    return numbers


def _indices(values: Sequence[int], device: Device) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _shared_fields(
    starts: list[int], lengths: list[int], device: Device
) -> tuple[Tensor, int, int, list[int]]:
    return _indices(starts, device), max(lengths, default=0), min(lengths, default=0), starts


@dataclass
class _SeqLenInfo:
    """Sequences that follow one another. `seqstart` has one more entry, where the last one ends."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    def to(self: _Record, device: Device) -> _Record:
        return moved(self, device)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device = None) -> "_SeqLenInfo":
        lengths = counts(seqlens, "seqlens")
        return cls(*_shared_fields([0, *itertools.accumulate(lengths)], lengths, device))

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """Overwrites the device tensor, so that a captured CUDA graph sees the new lengths."""
        lengths = counts(seqlens, "seqlens", len(self.seqstart_py) - 1)
        self.seqstart_py[1:] = itertools.accumulate(lengths)
        self._overwrite(self.seqstart, self.seqstart_py, lengths)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts [1, total, ...] into tensors of `batch_sizes` equally long sequences, by default one each."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"the tensor has shape {list(x.shape)}; it must be [1, {starts[-1]}, ...]")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else batch_sizes
        edges = [starts[first] for first in (0, *itertools.accumulate(sizes))]
        parts = x.squeeze(0).split([end - start for start, end in itertools.pairwise(edges)])
        return [part.unflatten(0, (size, len(part) // size)) for part, size in zip(parts, sizes, strict=True)]

    def _overwrite(self, tensor: Tensor, values: list[int], lengths: list[int]) -> None:
        tensor.copy_(_indices(values, "cpu"), non_blocking=True)
        self.max_seqlen = max([self.max_seqlen, *lengths])


@dataclass
class _GappySeqInfo(_SeqLenInfo):
    """Sequences with any starts. In a paged bias, starts count within the pages, and `seqlen` holds ends."""

    seqlen: Tensor
    seqlen_py: list[int]

    def intervals(self) -> Iterator[tuple[int, int]]:
        pairs = zip(self.seqstart_py, self.seqlen_py, strict=False)
        return ((start, start + length) for start, length in pairs)

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Device = None) -> "_SeqLenInfo":
        raise NotImplementedError("lengths do not place these sequences; use the bias's from_seqlens")

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        raise NotImplementedError("split needs sequences with no gaps; slice by intervals() instead")

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Device = None
    ) -> "_GappySeqInfo":
        """`seqstarts` ends with the total number of keys, unless `paged`."""
        paged = flag(paged, "paged")
        lengths = counts(seqlens, "kv_seqlen")
        starts = counts(seqstarts, "kv_seqstarts", len(lengths) + (not paged))
        stored = list(map(operator.add, starts, lengths)) if paged else lengths
        starts = [*starts, -1] if paged else starts
        return _GappySeqInfo(*_shared_fields(starts, lengths, device), _indices(stored, device), stored)


@dataclass
class _PaddedSeqLenInfo(_GappySeqInfo):
    """Sequences that start every `padding` rows."""

    padding: int

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Sequence[int], padding: int, *, device: Device = None
    ) -> "_PaddedSeqLenInfo":
        lengths = _fitting(counts(seqlens, "kv_seqlen"), padding)
        starts = [index * padding for index in range(len(lengths) + 1)]
        return cls(*_shared_fields(starts, lengths, device), _indices(lengths, device), lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        """Overwrites the device tensor, so that a captured CUDA graph sees the new lengths."""
        self.seqlen_py[:] = _fitting(counts(seqlens, "seqlens", len(self.seqlen_py)), self.padding)
        self._overwrite(self.seqlen, self.seqlen_py, self.seqlen_py)

    def _with_padding(self, padding: int) -> "_PaddedSeqLenInfo":
        _fitting(self.seqlen_py, padding)
        return dataclasses.replace(self, padding=padding)


def _fitting(lengths: list[int], padding: int) -> list[int]:
    if max(lengths, default=0) > padding:
        raise ValueError(f"a sequence has {max(lengths)} keys, but the padding leaves room for {padding}")
    return lengths
