"""The mask object that `foveal.attention` takes as `column_mask`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from foveal import _torch
from foveal.masks._arguments import Device, check_causal, check_count, check_indices
from foveal.masks._pictures import block_for_picture, draw

Align = Literal["top_left", "bottom_right"]
QueryLength = int | Literal["square"] | None


@dataclass(frozen=True, eq=False)
class ColumnMask:
    """Hides each key from up to two intervals of queries, and optionally from all that precede it.

    Attributes:
        hidden: int32 or int64 [batch or 1, mask heads, keys, 4]. The entries (a, b, c, d) of key j hide it
            from query i if a <= i < b or c <= i < d. Any values are legal.
        causal: whether key j is also hidden from query i when j > i + offset.
        align: that offset: 0 for "top_left", keys - queries for "bottom_right".
        query_length: the queries that the intervals were written for, to which a call is then held. "square"
            is one for each key, and None lets any call use the mask.
        ranks: int32 or int64 [batch or 1, n], or None. The intervals then count the first n queries in
            another order, so they are held against ranks[b, i], clamped to [0, n), in place of i. A row that
            starts with a negative entry keeps the queries' own order.
    """

    hidden: Tensor
    causal: bool = False
    align: Align = "top_left"
    query_length: QueryLength = None
    ranks: Tensor | None = None

    def __post_init__(self) -> None:
        check_indices("hidden", self.hidden)
        if self.hidden.ndim != 4 or self.hidden.shape[3] != 4:
            raise ValueError(f"hidden must be [batch, heads, keys, 4], not {list(self.hidden.shape)}")
        if self.ranks is not None:
            check_indices("ranks", self.ranks)
            if self.ranks.ndim != 2 or (
                self.ranks.shape[0] != 1 and self.ranks.shape[0] != self.hidden.shape[0]
            ):
                shape, batch = list(self.ranks.shape), self.hidden.shape[0]
                raise ValueError(f"ranks must be [1 or {batch}, queries], like hidden's batch, not {shape}")
        check_causal(self.causal)
        if self.align not in ("top_left", "bottom_right"):
            raise ValueError(f"align must be 'top_left' or 'bottom_right', not {self.align!r}")
        if isinstance(self.query_length, str):
            if self.query_length != "square":
                raise ValueError(f"query_length must be an int, 'square' or None, not {self.query_length!r}")
        elif self.query_length is not None:
            check_count("query_length", self.query_length)

    def to(self, device: Device, *, non_blocking: bool = False) -> "ColumnMask":
        """The same mask on `device`."""
        moved = {name: x.to(device=device, non_blocking=non_blocking) for name, x in _tensors(self).items()}
        return replace(self, hidden=moved["hidden"], ranks=moved.get("ranks"))

    def to_dense(self, query_length: int | None = None) -> Tensor:
        """bool [batch, heads, queries, keys], True where visible. By default for the mask's own queries."""
        queries = self._query_count(query_length)
        return self._visible(0, queries, queries)

    def density(self, query_length: int | None = None) -> float:
        """The mean of `to_dense(query_length)`, or 0 if that is empty, in memory linear in the keys."""
        queries = self._query_count(query_length)
        viewers = self._count_viewers(0, queries, queries)
        return int(viewers.sum()) / max(viewers.numel() * queries, 1)

    def picture(
        self, query_length: int | None = None, *, batch: int = 0, head: int = 0, size: int = 32
    ) -> str:
        """One head's mask as text, with queries down and keys across: '#' is visible and '.' hidden.

        A mask of more than `size` queries or keys is drawn in square blocks, with '+' for a mixed one.
        """
        queries = self._query_count(query_length)
        batches, heads, keys, _ = self.hidden.shape
        block = block_for_picture(queries, keys, size, batch=(batch, batches), head=(head, heads))
        ranks = None if self.ranks is None else self.ranks[batch % len(self.ranks)][None]
        one = replace(self, hidden=self.hidden[batch, head][None, None], ranks=ranks).to("cpu")
        lines = []
        for begin in range(0, queries if keys else 0, block):
            end = min(begin + block, queries)
            blocks = one._count_viewers(begin, end, queries).flatten().split(block)
            lines.append([((viewers == end - begin).all(), viewers.any()) for viewers in blocks])
        return draw(lines)

    def _query_count(self, query_length: int | None) -> int:
        if query_length is None:
            own = self.query_length
            return self.hidden.shape[2] if own is None or isinstance(own, str) else own
        check_count("query_length", query_length)
        return query_length

    def _first_queries(self, queries: int) -> Tensor:
        """For each key, the first query that the causal edge lets see it."""
        keys = self.hidden.shape[2]
        key = torch.arange(keys, device=self.hidden.device)
        if not self.causal:
            return torch.zeros_like(key)
        return key if self.align == "top_left" else key - (keys - queries)

    def _visible(self, begin: int, end: int, queries: int) -> Tensor:
        """The rows of `to_dense(queries)` in [begin, end)."""
        query = rank = torch.arange(begin, end, device=self.hidden.device)[:, None]
        if self.ranks is not None and (count := self.ranks.shape[1]) > 0:
            given = self.ranks[:, None, query.clamp(max=count - 1)].clamp(0, count - 1)
            rank = given.where((query < count) & (self.ranks[:, :1, None, None] >= 0), query)
        a, b, c, d = self.hidden[:, :, None].unbind(-1)
        return (
            (query >= self._first_queries(queries)) & ((rank < a) | (rank >= b)) & ((rank < c) | (rank >= d))
        )

    def _count_viewers(self, begin: int, end: int, queries: int) -> Tensor:
        """[batch, heads, keys]: how many of the queries in [begin, end) see each key."""
        if self.ranks is not None:
            strips = (self._visible(row, min(row + 64, end), queries) for row in range(begin, end, 64))
            return sum((strip.sum(2) for strip in strips), torch.zeros_like(self.hidden[..., 0]))
        first = self._first_queries(queries).clamp(begin, end)
        a, b, c, d = self.hidden.long().clamp(min=first[:, None]).clamp(max=end).unbind(-1)
        in_both = (b.minimum(d) - a.maximum(c)).clamp(min=0)
        return end - first - (b - a).clamp(min=0) - (d - c).clamp(min=0) + in_both


def _tensors(mask: ColumnMask) -> dict[str, Tensor]:
    return {"hidden": mask.hidden} if mask.ranks is None else {"hidden": mask.hidden, "ranks": mask.ranks}


def _unflatten(leaves: Iterable[Any], context: tuple[bool, Align, QueryLength]) -> ColumnMask:
    # Not through the constructor: tree_map may put anything in the tensor's place.
    mask = object.__new__(ColumnMask)
    hidden, ranks = (*leaves, None)[:2]
    names = "hidden", "ranks", "causal", "align", "query_length"
    for name, value in zip(names, (hidden, ranks, *context), strict=True):
        object.__setattr__(mask, name, value)
    return mask


_torch.register_pytree_node(
    ColumnMask,
    lambda mask: (list(_tensors(mask).values()), (mask.causal, mask.align, mask.query_length)),
    _unflatten,
    serialized_type_name="foveal.masks.ColumnMask",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=lambda mask: (
        [(_torch.GetAttrKey(name), tensor) for name, tensor in _tensors(mask).items()],
        (mask.causal, mask.align, mask.query_length),
    ),
)
