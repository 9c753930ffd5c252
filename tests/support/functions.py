"""Score functions with their tensors in view, and seeded functions and lists of blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from foveal import masks


@dataclass(frozen=True)
class ScoreMod:
    """formula(score, b, h, i, j, *tensors) must also work on whole grids. The tensors get gradients."""

    formula: Callable
    tensors: tuple = ()

    def __call__(self, *arguments):
        return self.formula(*arguments, *self.tensors)

    def with_tensors(self, change):
        return replace(self, tensors=tuple(map(change, self.tensors)))

    def __repr__(self):
        return f"{self.formula.__name__}{[list(x.shape) for x in self.tensors]}"


def capped_with_distances(score, b, h, i, j, table, gains):
    return 3 * torch.tanh(score * gains[h] / 3) + table[h, (j - i).clamp(-20, 20) + 20]


def seeded(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2000 + seed)).to(device)


def score_mod(heads, device, seed=0):
    return ScoreMod(
        capped_with_distances,
        (seeded(device, heads, 41, seed=seed), 1 + seeded(device, heads, seed=seed + 1) / 4),
    )


def mask_mod(batch, rows, device, seed=0):
    """Documents that differ by sequence, with a window in odd heads. Tiles come in all three classes."""
    starts = seeded(device, batch, rows, seed=seed) > 2.7
    documents, reach = starts.cumsum(1), 70 + seed % 100
    return lambda b, h, i, j: (documents[b, i] == documents[b, j]) & ((h % 2 == 0) | ((i - j).abs() < reach))


def block_lists(shape, block_size, device, seed=0):
    """For scores of that shape. A list names about half the blocks, some twice, and some that are absent."""
    batch, heads, queries, keys = shape
    rows, columns = -(-queries // block_size[0]), -(-keys // block_size[1])
    generator = torch.Generator().manual_seed(3000 + seed)
    indices = torch.randint(-1, columns + 1, (batch, heads, rows, columns + 2), generator=generator)
    counts = torch.randint(columns // 2, columns + 4, (batch, heads, rows), generator=generator)
    dtype = (torch.int32, torch.int64)[seed % 2]
    return masks.blocks(
        indices.to(device, dtype), block_size, counts=counts.to(device, dtype) if seed % 3 else None
    )


def lists_of(mask):
    """The indices and the counts of a mask that `masks.blocks` made."""
    return mask._tensors["block_mask"], mask._tensors.get("block_counts")


def with_rows_for(mask, queries):
    """The same lists, and empty ones for further queries."""
    indices, counts = lists_of(mask)
    more = -(-queries // mask.block_size[0]) - indices.shape[2]
    return masks.blocks(
        pad(indices, (0, 0, 0, more), value=-1),
        mask.block_size,
        counts=None if counts is None else pad(counts, (0, more)),
    )
