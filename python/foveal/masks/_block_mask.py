"""The mask object that `foveal.attention` takes as `block_mask`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from foveal import _torch
from foveal.masks._arguments import Device, check_count
from foveal.masks._pictures import block_for_picture, draw


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Says which blocks of keys each block of queries sees. `blocks` and `from_function` make one.

    `to_dense`, `density` and `picture` run attention under the mask, so they show what a call does. They
    default to the lengths that the mask was made for. For lists, those reach to the end of the last blocks.
    """

    # Options of the operator; see _attention/_options.py.
    _tensors: dict[str, Tensor] = field(repr=False)
    _values: dict[str, Any] = field(repr=False)

    @property
    def block_size(self) -> tuple[int, int]:
        """The queries and the keys in a block."""
        return self._values["block_grid"][0], self._values["block_grid"][1]

    def to(self, device: Device, *, non_blocking: bool = False) -> "BlockMask":
        """The same mask on `device`."""
        moved = {name: x.to(device=device, non_blocking=non_blocking) for name, x in self._tensors.items()}
        return BlockMask(moved, self._values)

    def to_dense(self, query_length: int | None = None, key_length: int | None = None) -> Tensor:
        """bool [batch, heads, queries, keys], True where visible."""
        from foveal._attention._materialise import probabilities

        return probabilities(*self._zeros(query_length, key_length), block_mask=self) > 0

    def density(self, query_length: int | None = None, key_length: int | None = None) -> float:
        """The mean of `to_dense`, or 0 if that is empty, in memory linear in the lengths."""
        q, k = self._zeros(query_length, key_length)
        counts = self._count_visible(q, k, k.new_ones(k.shape[1], 1))
        return float(counts.double().sum()) / max(counts.numel() * k.shape[1], 1)

    def picture(
        self,
        query_length: int | None = None,
        key_length: int | None = None,
        *,
        batch: int = 0,
        head: int = 0,
        size: int = 32,
    ) -> str:
        """One head's mask as text, with queries down and keys across: '#' is visible and '.' hidden.

        A mask of more than `size` queries or keys is drawn in square blocks, with '+' for a mixed one.
        """
        q, k = self._zeros(query_length, key_length)
        (batches, queries, heads, _), keys = q.shape, k.shape[1]
        block = block_for_picture(queries, keys, size, batch=(batch, batches), head=(head, heads))
        if not queries or not keys:
            return ""
        column = torch.arange(keys, device=k.device)[:, None] // block
        # A few columns at a time, since the output has them for every query and head.
        groups = torch.arange(-(-keys // block), device=k.device).split(32)
        counts = torch.cat(
            [self._count_visible(q, k, (column == group).to(k.dtype))[batch, :, head] for group in groups], 1
        ).cpu()
        widths = column.flatten().bincount().cpu()
        return draw(zip((rows == widths).all(0), rows.any(0), strict=True) for rows in counts.split(block))

    def __getattr__(self, name: str) -> Tensor:
        """torch.export reaches a pytree's leaves as attributes."""
        if name not in self.__dict__.get("_tensors", ()):
            raise AttributeError(f"a BlockMask has no attribute {name!r}")
        return self._tensors[name]

    def _table(self) -> Tensor:
        return self._tensors["block_classes" if "block_classes" in self._tensors else "block_mask"]

    def _blocks_reached(self) -> int:
        """One more than the highest block of keys that a list names."""
        lists, counts = self._table(), self._tensors.get("block_counts")
        if counts is not None:
            lists = lists.where(torch.arange(lists.shape[-1], device=lists.device) < counts[..., None], -1)
        return max(int(lists.max()) + 1, 0) if lists.numel() else 0

    def _zeros(self, queries: int | None, keys: int | None) -> tuple[Tensor, Tensor]:
        """A q and a k that give every visible pair the score 0."""
        table = self._table()
        block_queries, block_keys, *made_for = self._values["block_grid"]
        if queries is None:
            queries = made_for[0] if made_for else table.shape[2] * block_queries
        if keys is None:
            keys = made_for[1] if made_for else self._blocks_reached() * block_keys
        check_count("query_length", queries)
        check_count("key_length", keys)
        q, k = (
            table.new_zeros(1, rows, 1, 8, dtype=torch.bfloat16).expand(len(table), -1, table.shape[1], -1)
            for rows in (queries, keys)
        )
        return q, k

    def _count_visible(self, q: Tensor, k: Tensor, marks: Tensor) -> Tensor:
        """[batch, queries, heads, n]: how many of a query's keys have each of n `marks`, which are 0 or 1."""
        from foveal._attention._explicit import forward

        v = marks[None, :, None].expand(*k.shape[:3], -1)
        shares, lse, _ = forward(q, k, v, block_mask=self, out_dtype=torch.float32)
        return (shares * lse.exp().mT[..., None]).round()


_Context = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]


def _context(mask: BlockMask) -> _Context:
    return tuple(mask._tensors), tuple(mask._values.items())


def _unflatten(leaves: Iterable[Any], context: _Context) -> BlockMask:
    return BlockMask(dict(zip(context[0], leaves, strict=True)), dict(context[1]))


def _as_tuples(dumped: Any) -> Any:
    return tuple(map(_as_tuples, dumped)) if isinstance(dumped, list) else dumped


_torch.register_pytree_node(
    BlockMask,
    lambda mask: (list(mask._tensors.values()), _context(mask)),
    _unflatten,
    serialized_type_name="foveal.masks.BlockMask",
    to_dumpable_context=list,
    from_dumpable_context=_as_tuples,
    flatten_with_keys_fn=lambda mask: (
        [(_torch.GetAttrKey(name), tensor) for name, tensor in mask._tensors.items()],
        _context(mask),
    ),
)
