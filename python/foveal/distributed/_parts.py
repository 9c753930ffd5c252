"""Cuts tensors into ranges along an axis, and joins the parts again."""

import itertools
from collections.abc import Sequence

from torch import Tensor

# The axes of q, k, v and out, packed or not.
ROWS, HEADS = -3, -2


def even_ranges(total: int, count: int) -> list[range]:
    """Consecutive ranges whose sizes differ by at most one."""
    return [range(*ends) for ends in itertools.pairwise(total * at // count for at in range(count + 1))]


def take(x: Tensor, dim: int, part: range) -> Tensor:
    """A view."""
    return x[(slice(None),) * (dim % x.ndim) + (slice(part.start, part.stop, part.step),)]


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    """The shape of x with another size along `dim`."""
    shape = list(x.shape)
    shape[dim] = size
    return shape


def join(pieces: Sequence[Tensor], dim: int, parts: Sequence[range]) -> Tensor:
    """The inverse of taking each part. Where parts overlap, their pieces add up."""
    size = max((part[-1] + 1 for part in parts if part), default=0)
    shape, overlap = resized(pieces[0], dim, size), sum(map(len, parts)) > size
    whole = pieces[0].new_zeros(shape) if overlap else pieces[0].new_empty(shape)
    write = Tensor.add_ if overlap else Tensor.copy_
    for piece, part in zip(pieces, parts, strict=True):
        write(take(whole, dim, part), piece)
    return whole


def with_four_axes(tensor: Tensor) -> Tensor:
    """A dense mask or a bias as [B, H, Sq, Sk], each of which may be 1."""
    return tensor[(None,) * (4 - tensor.ndim)]


def take_unless_broadcast(x: Tensor, dim: int, part: range) -> Tensor:
    return x if x.shape[dim] == 1 else take(x, dim, part)
