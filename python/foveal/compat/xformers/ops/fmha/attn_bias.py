"""xFormers' bias classes. Each names the options of `foveal.attention` that it stands for.

In the docstrings, query i and key j count from the start of their sequence, d is its keys minus its queries,
and w is `_window_size`.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal._runtime._tensors import check_tensor
from foveal.compat._axes import check_axes
from foveal.compat.xformers.ops.fmha._seqinfo import (
    Device,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
    counts,
    moved,
)

_Bias = TypeVar("_Bias", bound="AttentionBias")


class AttentionBias:
    """The base of the biases that are not plain tensors."""

    def to(self: _Bias, device: Device) -> _Bias:
        return moved(self, device)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The bias as a tensor of `shape`, for tests: 0 where a key is visible, and -inf elsewhere."""
        visible = self._visible(shape[-2], shape[-1], device)
        bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)
        return bias.expand(*shape[:-2], -1, -1).contiguous()

    def _band(self) -> Options:
        """`causal`, `window` and `align`."""
        raise NotImplementedError(f"{type(self).__name__} does not say which keys are visible")

    def _visible(self, rows: int, columns: int, device: Device) -> Tensor:
        return _band_grid(self._band(), rows, columns, device)


def _band_grid(band: Options, rows: int, columns: int, device: Device) -> Tensor:
    diagonal = 0 if band.get("align") == "top_left" else columns - rows
    left, right = band.get("window", (None, None))
    right = 0 if band.get("causal") else right
    visible = torch.ones(rows, columns, dtype=torch.bool, device=device)
    visible = visible if left is None else visible.triu(diagonal - left)
    return visible if right is None else visible.tril(diagonal + right)


@dataclass
class _LastKeys:
    """Leaves a causal bias w keys, the query's own included."""

    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size <= 0:
            raise ValueError(f"window_size is {self._window_size}; it must be at least 1")

    def _band(self) -> Options:
        return {"causal": True, "window": (self._window_size - 1, None)}


@dataclass
class _NearKeys:
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        for name, side in (("window_left", self.window_left), ("window_right", self.window_right)):
            if side < 0:
                raise ValueError(f"{name} is {side}; it must be at least 0")

    def _band(self) -> Options:
        return {"window": (self.window_left, self.window_right)}


class _TopLeft:
    def _band(self) -> Options:
        return {"causal": True, "align": "top_left"}


class _BottomRight:
    def _band(self) -> Options:
        return {"causal": True}


class LowerTriangularMask(_TopLeft, AttentionBias):
    """j <= i."""

    def __init__(self, device: Device = None) -> None:
        """There is no tensor to put on `device`."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """j <= i, and `bias` is added."""

    def __init__(self, bias: Tensor) -> None:
        check_tensor(bias, "bias")
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias.to(device)


class LowerTriangularFromBottomRightMask(_BottomRight, AttentionBias):
    """j <= i + d."""

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_LastKeys, LowerTriangularFromBottomRightMask):
    """i + d - w < j <= i + d."""


@dataclass
class LocalAttentionFromBottomRightMask(_NearKeys, AttentionBias):
    """i + d - window_left <= j <= i + d + window_right."""


@dataclass
class _Blocks(AttentionBias):
    """All sequences share the rows of one batch entry, and each sees only its own keys."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def _band(self) -> Options:
        return {}

    def _sequences(self) -> Options:
        return {
            "cu_seqlens_q": self.q_seqinfo.seqstart,
            "max_seqlen_q": self.q_seqinfo.max_seqlen,
            "max_seqlen_k": self.k_seqinfo.max_seqlen,
            **self._keys(),
        }

    def _keys(self) -> Options:
        keys = self.k_seqinfo
        return {"cu_seqlens_k": keys.seqstart, "seqlens_k": getattr(keys, "seqlen", None)}

    def _key_rows(self) -> Iterator[Tensor]:
        return (torch.arange(start, end) for start, end in self.k_seqinfo.intervals())

    def _check_covers(self, rows: int, columns: int) -> None:
        for side, needed, given in (
            ("queries", self.q_seqinfo.seqstart_py[-1], rows),
            ("keys", self._rows_of_keys(), columns),
        ):
            if needed > given:
                raise ValueError(f"attn_bias spans {needed} {side}, but there are only {given}")

    def _rows_of_keys(self) -> int:
        return self.k_seqinfo.seqstart_py[-1]

    def _visible(self, rows: int, columns: int, device: Device) -> Tensor:
        self._check_covers(rows, columns)
        visible = torch.zeros(rows, columns, dtype=torch.bool, device=device)
        for (start, end), keys in zip(self.q_seqinfo.intervals(), self._key_rows(), strict=True):
            visible[start:end, keys] = _band_grid(self._band(), end - start, len(keys), device)
        return visible


def _queries(q_seqlen: Sequence[int], kv_seqlen: Sequence[int], device: Device) -> _SeqLenInfo:
    return _SeqLenInfo.from_seqlens(counts(q_seqlen, "q_seqlen", len(kv_seqlen)), device=device)


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors]).unsqueeze(0)


@dataclass
class BlockDiagonalMask(_Blocks):
    """Sequences that follow one another, each of which sees all its keys."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Device = None
    ) -> "BlockDiagonalMask":
        queries = _queries(q_seqlen, q_seqlen if kv_seqlen is None else kv_seqlen, device)
        if kv_seqlen is None or list(kv_seqlen) == list(q_seqlen):
            return cls(queries, queries)
        return cls(queries, _SeqLenInfo.from_seqlens(counts(kv_seqlen, "kv_seqlen"), device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Joins tensors [b, m, ...], each b sequences of length m, into one [1, total, ...]."""
        joined = _joined(tensors)
        return cls._of(tensors, tensors), joined

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        if [len(q) for q in tensors_q] != [len(k) for k in tensors_k]:
            raise ValueError("tensors_q and tensors_k must pair up, with equal batch sizes")
        if tensors_v is not None and [v.shape[:2] for v in tensors_v] != [k.shape[:2] for k in tensors_k]:
            raise ValueError("tensors_k and tensors_v must pair up, with equal batch sizes and lengths")
        q, k, v = _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)
        return cls._of(tensors_q, tensors_k), q, k, v

    @classmethod
    def _of(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> "BlockDiagonalMask":
        bias = cls.from_seqlens(_lengths(queries), _lengths(keys), device=queries[0].device)
        bias._batch_sizes = [len(tensor) for tensor in queries]
        return bias

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("queries and keys have different lengths; use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._layout())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._layout())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._layout(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._layout(), window_size)

    def _layout(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(_TopLeft, BlockDiagonalMask):
    """j <= i."""


class BlockDiagonalCausalFromBottomRightMask(_BottomRight, BlockDiagonalMask):
    """j <= i + d."""


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_LastKeys, BlockDiagonalCausalMask):
    """i - w < j <= i."""

    _window_size: int = 0

    def _band(self) -> Options:
        return {**super()._band(), "align": "top_left"}


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_LastKeys, BlockDiagonalCausalFromBottomRightMask):
    """i + d - w < j <= i + d."""

    _window_size: int = 0


def _padded(
    q_seqlen: Sequence[int], padding: int, kv_seqlen: Sequence[int], device: Device = None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    queries = _queries(q_seqlen, kv_seqlen, device)
    return queries, _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, padding, device=device)


@dataclass
class BlockDiagonalPaddedKeysMask(_Blocks):
    """The keys of sequence b start at row b * kv_padding. The rows that they leave free may hold anything."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        """`causal_diagonal` is ignored."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(
        self, block_tables: Tensor, page_size: int, paged_type: type["PagedBlockDiagonalPaddedKeysMask"]
    ) -> "PagedBlockDiagonalPaddedKeysMask":
        keys = self.k_seqinfo._with_padding(_capacity(block_tables, page_size, self.q_seqinfo))
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )


@dataclass
class BlockDiagonalCausalWithOffsetPaddedKeysMask(_BottomRight, BlockDiagonalPaddedKeysMask):
    """j <= i + d. `causal_diagonal` is ignored."""

    causal_diagonal: Any = None


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(_NearKeys, BlockDiagonalPaddedKeysMask):
    """i + d - window_left <= j <= i + d + window_right."""

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_LastKeys, BlockDiagonalPaddedKeysMask):
    """i + d - w < j <= i + d."""

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


@dataclass
class BlockDiagonalGappyKeysMask(_Blocks):
    """The keys of sequence b start at row kv_seqstarts[b]. The rows in the gaps may hold anything."""

    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device = None,
    ) -> "BlockDiagonalGappyKeysMask":
        """`kv_seqstarts` has one more entry, the total number of keys."""
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys)

    def make_paged(
        self,
        block_tables: Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type["PagedBlockDiagonalGappyKeysMask"],
    ) -> "PagedBlockDiagonalGappyKeysMask":
        """For keys whose sequence b lies within the `notional_padding` rows from b * notional_padding."""
        _capacity(block_tables, page_size, self.q_seqinfo)
        if notional_padding % page_size:
            raise ValueError(
                f"notional_padding is {notional_padding}; it must be a multiple of page_size ({page_size})"
            )
        keys = self.k_seqinfo
        starts = [start - index * notional_padding for index, start in enumerate(keys.seqstart_py[:-1])]
        paged = _GappySeqInfo.from_seqlens_gappy(starts, keys.seqlen_py, True, device=block_tables.device)
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(_BottomRight, BlockDiagonalGappyKeysMask):
    """j <= i + d."""


def _capacity(block_tables: Tensor, page_size: int, queries: _SeqLenInfo) -> int:
    check_axes(block_tables, "block_tables", len(queries.seqstart_py) - 1, "pages")
    if operator.index(page_size) < 1:
        raise ValueError(f"page_size is {page_size}; it must be at least 1")
    return block_tables.shape[1] * page_size


@dataclass
class _PagedBlocks(_Blocks):
    """Slot t of sequence b is row block_tables[b, t // page_size] * page_size + t % page_size of the keys."""

    k_seqinfo: _GappySeqInfo
    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        capacity = _capacity(self.block_tables, self.page_size, self.q_seqinfo)
        if (slots := max(self.k_seqinfo.seqlen_py, default=0)) > capacity:
            raise ValueError(f"a sequence needs {slots} slots, but block_tables has pages for {capacity}")

    def _keys(self) -> Options:
        return {"page_table": self.block_tables, "seqlens_k": self.k_seqinfo.seqlen}

    def _first_slots(self) -> list[int]:
        return [0] * len(self.k_seqinfo.seqlen_py)

    def _key_rows(self) -> Iterator[Tensor]:
        tables, ends = self.block_tables.cpu().long(), self.k_seqinfo.seqlen_py
        for pages, start, end in zip(tables, self._first_slots(), ends, strict=True):
            slots = torch.arange(start, end)
            yield pages[slots // self.page_size] * self.page_size + slots % self.page_size

    def _rows_of_keys(self) -> int:
        # Only the device knows, and the kernels check the pages.
        return 0

    def _visible(self, rows: int, columns: int, device: Device) -> Tensor:
        """As wide as the pool up to the last page in the table, whatever `columns` is."""
        return super()._visible(rows, (int(self.block_tables.max()) + 1) * self.page_size, device)


@dataclass
class PagedBlockDiagonalPaddedKeysMask(_PagedBlocks):
    """The keys of each sequence fill the first slots of its pages."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> "PagedBlockDiagonalPaddedKeysMask":
        check_tensor(block_tables, "block_tables")
        device = block_tables.device if device is None else device
        queries = _queries(q_seqlen, kv_seqlen, device)
        capacity = _capacity(block_tables, page_size, queries)
        keys = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, capacity, device=device)
        return cls(queries, keys, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(_BottomRight, PagedBlockDiagonalPaddedKeysMask):
    """j <= i + d."""


class PagedBlockDiagonalGappyKeysMask(_PagedBlocks):
    """The keys of sequence b start at slot kv_seqstarts[b] of its pages."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> "PagedBlockDiagonalGappyKeysMask":
        """The three lists are equally long."""
        check_tensor(block_tables, "block_tables")
        device = block_tables.device if device is None else device
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys, block_tables, page_size)

    def _keys(self) -> Options:
        starts = self.k_seqinfo.seqstart[:-1]
        return {**super()._keys(), "starts_k": starts, "seqlens_k": self.k_seqinfo.seqlen - starts}

    def _first_slots(self) -> list[int]:
        return self.k_seqinfo.seqstart_py[:-1]


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(_BottomRight, PagedBlockDiagonalGappyKeysMask):
    """j <= i + d."""


VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)

_CLASSES = tuple(
    value
    for name, value in globals().items()
    if "Mask" in name and isinstance(value, type) and issubclass(value, AttentionBias)
)
