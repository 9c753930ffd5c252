"""Folds any number of leading axes into the two, outer and inner, that the core takes.

The tensors are q, k, v and then the biases. Each ends in three axes of its own. A pair bias is one that
varies along the queries: kernels share it among the rows of the inner axis, and it is too large to write out
along an axis that it is broadcast over. Where two axes are too few to avoid that, a third is looped over.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Axes = list[int]


class Layout(NamedTuple):
    shape: Shape
    strides: Shape


class Steps(NamedTuple):
    """How one tensor is folded: the arguments of expand, permute and reshape. None skips a step."""

    expanded: Shape | None
    order: Shape | None
    shape: Shape | None
    # Autograd then adds up parts of the gradient.
    repeated: bool = False


class Folding(NamedTuple):
    tensors: list[Steps]
    # Folded tensors then have one more axis in front.
    loops: bool
    out_shape: Shape | None
    out_order: Shape | None


def plan(*shapes_and_strides: tuple[Shape, Shape]) -> Folding:
    rank = len(shapes_and_strides[0][0])
    layouts = [
        Layout((1,) * (rank - len(shape)) + tuple(shape), (0,) * (rank - len(shape)) + strides)
        for shape, strides in shapes_and_strides
    ]
    q_shape = layouts[0].shape
    groups = _group_axes(layouts)
    moved = [axis for group in groups for axis in group]
    order = (*[axis for axis in range(rank - 3) if axis not in moved], *moved, rank - 3, rank - 2, rank - 1)
    permutes, loops = moved != sorted(moved), len(groups) == 3

    tensors = []
    for (given_shape, _), (shape, _) in zip(shapes_and_strides, layouts, strict=True):
        varying = [axis for group in groups if _varies(shape, group) for axis in group]
        expanded = tuple(q_shape[axis] if axis in varying else shape[axis] for axis in range(rank))
        folded = (*[_size(expanded, group) for group in groups], *shape[-3:])
        expands = any(shape[axis] == 1 for axis in varying)
        tensors.append(
            Steps(
                expanded if expands or permutes else None,
                order if permutes else None,
                None if len(given_shape) == rank and not permutes and expanded == folded else folded,
                repeated=expands or (loops and not _varies(shape, groups[0])),
            )
        )
    if permutes:
        inverse = tuple(order.index(axis) for axis in range(rank))
        return Folding(tensors, loops, tuple(q_shape[axis] for axis in order), inverse)
    return Folding(tensors, loops, None if tensors[0].shape is None else q_shape, None)


def fold(tensors: Sequence[Tensor], folding: Folding) -> list[list[Tensor]]:
    """The tensors of each call, with five axes."""
    folded = [_folded(tensor, steps) for tensor, steps in zip(tensors, folding.tensors, strict=True)]
    if not folding.loops:
        return [folded]
    parts = [tensor.unbind() for tensor in folded]
    return [[part[index % len(part)] for part in parts] for index in range(len(parts[0]))]


def unfold(outs: Sequence[Tensor], folding: Folding) -> Tensor:
    """The calls' results as one contiguous tensor of q's shape."""
    out = torch.stack(list(outs)) if folding.loops else outs[0]
    if folding.out_shape is not None:
        out = out.view(folding.out_shape)
    return out if folding.out_order is None else out.permute(folding.out_order).contiguous()


def _folded(tensor: Tensor, steps: Steps) -> Tensor:
    if steps.repeated and tensor.requires_grad:
        tensor = tensor.float()  # so that the gradient is rounded only after the sum
    if steps.expanded is not None:
        tensor = tensor.expand(steps.expanded)
    if steps.order is not None:
        tensor = tensor.permute(steps.order)
    return tensor if steps.shape is None else tensor.reshape(steps.shape)


def _group_axes(layouts: Sequence[Layout]) -> list[Axes]:
    """The leading axes, but for those of size 1, as (outer, inner) or (looped, outer, inner)."""
    inputs, sizes = layouts[:3], layouts[0].shape[:-3]
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    pairs = [bias for bias in layouts[3:] if bias.shape[-2] != 1]

    def shares_pairs(group: Axes) -> bool:
        return not any(_varies(pair.shape, group) for pair in pairs)

    # Copy nothing if that will do, or else the key biases, which are small, or else whatever must be.
    groups = _merged(axes, pairs, in_place=layouts)
    if len(groups) > 2 or (len(groups) == 2 and not any(shares_pairs(group) for group in groups)):
        groups = _merged(axes, pairs, in_place=[*inputs, *pairs])
    if len(groups) > 2:
        groups = _merged(axes, pairs, in_place=[])

    looped: Axes = []
    while len(groups) > 2:
        smallest = 0
        for index in range(1, len(groups)):
            if _size(sizes, groups[index]) < _size(sizes, groups[smallest]):
                smallest = index
        looped += groups.pop(smallest)
    if _size(sizes, looped) == 0:
        return [axes, []]  # One empty call, so that there are gradients.

    outer, inner = [*groups, [], []][:2]
    if shares_pairs(outer) and (
        not inner or not shares_pairs(inner) or (pairs and _size(sizes, outer) > _size(sizes, inner))
    ):
        outer, inner = inner, outer
    return [looped, outer, inner] if looped else [outer, inner]


def _merged(axes: Axes, pairs: Sequence[Layout], in_place: Sequence[Layout]) -> list[Axes]:
    """Groups of axes that become one without writing out any of `pairs` or copying any of `in_place`."""
    groups: list[Axes] = []
    for axis in axes:
        for group in groups:
            if all(_repeats_alike(pair, group[-1], axis) for pair in pairs) and all(
                _views_as_one(layout, group[-1], axis) for layout in in_place
            ):
                group.append(axis)
                break
        else:
            groups.append([axis])
    return groups


def _repeats_alike(layout: Layout, first: int, second: int) -> bool:
    shape, strides = layout
    if shape[first] == 1 or shape[second] == 1:
        return shape[first] == 1 and shape[second] == 1
    if strides[first] == 0:
        return strides[second] == 0
    return strides[second] != 0


def _views_as_one(layout: Layout, first: int, second: int) -> bool:
    shape, strides = layout
    if shape[first] == 1 or shape[second] == 1:
        return shape[first] == 1 and shape[second] == 1
    return strides[first] == strides[second] * shape[second]


def _varies(shape: Shape, group: Axes) -> bool:
    return any(shape[axis] != 1 for axis in group)


def _size(shape: Shape, group: Axes) -> int:
    return math.prod([shape[axis] for axis in group])
