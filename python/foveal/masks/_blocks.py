"""Builds a BlockMask from lists of blocks, or from a function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._functions._program import CAPTURED, traced
from foveal._runtime import _dispatch, _hook, _tensors
from foveal._runtime._strides import unexpanded
from foveal._torch._untraced import untraced
from foveal.masks._arguments import Device, check_count, check_indices, choose_device, move
from foveal.masks._block_mask import BlockMask

BlockSize = int | tuple[int, int]

# Blocks are whole numbers of cells; see rules/block_mask.h.
CELL = 64


def blocks(indices: Tensor, block_size: BlockSize, *, counts: Tensor | None = None) -> BlockMask:
    """Each block of queries sees only the blocks of keys that its list names.

    The mask refers to its tensors and reads nothing yet, so a new one for each call costs nothing.

    Args:
        indices: int32 or int64 [batch or 1, heads, query blocks, n], in any order. `heads` is 1, the key
            heads or the query heads. A negative entry names no block, nor does one past the sequence's end.
            A repeated one counts once.
        block_size: One size, or (queries, keys), in multiples of 64. Queries may also be 1: each token then
            has a list of its own, which the heads of a GQA group must share.
        counts: [batch or 1, heads, query blocks]: how many of the n entries are in use. By default all are.
    """
    check_indices("indices", indices)
    if indices.dim() != 4:
        raise ValueError(f"indices must be [batch, heads, query blocks, n], not {list(indices.shape)}")
    tensors = {"block_mask": indices}
    if counts is not None:
        check_indices("counts", counts)
        if counts.shape != indices.shape[:3]:
            raise ValueError(
                f"counts must be {list(indices.shape[:3])}, like indices, not {list(counts.shape)}"
            )
        tensors["block_counts"] = counts
    return BlockMask(tensors, {"block_grid": _sides(block_size, by_token=True)})


def from_function(
    mask_mod: Callable[..., Any],
    query_length: int,
    key_length: int | None = None,
    *,
    batch: int = 1,
    heads: int = 1,
    block_size: BlockSize = 128,
    device: Device | None = None,
) -> BlockMask:
    """Finds once, for all layers, which blocks `mask_mod(b, h, i, j)` hides, leaves whole or cuts through.

    It takes a byte for each block, and never waits for the device. The mask keeps copies of the tensors and
    numbers that the function reads, so later changes to those do not reach it.

    Args:
        query_length, key_length: Those of the calls, or with packed or paged sequences any that cover the
            longest. There are as many keys as queries by default.
        batch, heads: The calls' sequences, if the function reads b, and their query heads, if it reads h.
        block_size: One size, or (queries, keys), in multiples of 64.
        device: By default that of the function's tensors, or else the CPU.
    """
    key_length = query_length if key_length is None else key_length
    for name, count in {
        "query_length": query_length,
        "key_length": key_length,
        "batch": batch,
        "heads": heads,
    }.items():
        check_count(name, count)
    grid = (*_sides(block_size, by_token=False), query_length, key_length)
    values = traced(mask_mod, "mask", choose_device(device))
    device = choose_device(device, *values.values())
    tensors = {name: _copy(values.pop(name), device) for name in CAPTURED["mask"] if name in values}
    classes = classify(values | tensors, grid, batch, heads, device)
    return BlockMask({"block_classes": classes, **tensors}, {"block_grid": grid, **values})


def classify(
    function: dict[str, Any], grid: Sequence[int], batch: int, heads: int, device: torch.device
) -> Tensor:
    """uint8 [batch, heads, query blocks, key blocks]: 0 is hidden, 1 partial and 2 whole."""
    like = torch.empty(0, dtype=torch.uint8, device=device)
    tensors = [function[name] for name in CAPTURED["mask"] if name in function]
    numbers = [list(function.get(name, ())) for name in ("mask_integers", "mask_floats")]
    run = _classify if _dispatch.can_skip(like, like, like, tensors) else torch.ops.foveal.classify.default
    return run(like, [batch, heads], list(grid), function["mask_mod"], tensors, *numbers)


def block_sides(block_size: Any, name: str) -> tuple[int, int]:
    sides = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sides) != 2:
        raise ValueError(f"{name} must be an int or (queries, keys), not {block_size!r}")
    for side in sides:
        check_count(name, side, least=1)
    return int(sides[0]), int(sides[1])


def _sides(block_size: Any, by_token: bool) -> tuple[int, int]:
    sides = block_sides(block_size, "block_size")
    if sides[1] % CELL or (sides[0] % CELL and not (by_token and sides[0] == 1)):
        also = ", or have 1 query" if by_token else ""
        raise ValueError(f"block_size must be in multiples of {CELL}{also}, not {block_size!r}")
    return sides


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return move(unexpanded(tensor), device).clone().expand(tensor.shape)


def _new_classes(like: Tensor, planes: Sequence[int], grid: Sequence[int], *_function: Any) -> Tensor:
    block_queries, block_keys, queries, keys = grid
    return like.new_empty(
        *planes, (queries + block_queries - 1) // block_queries, (keys + block_keys - 1) // block_keys
    )


@untraced
def _classify(
    like: Tensor,
    planes: Sequence[int],
    grid: Sequence[int],
    program: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
) -> Tensor:
    classes = _new_classes(like, planes, grid)
    options = {"mask_mod": program, "mask_integers": integers, "mask_floats": floats, "block_grid": grid}
    options.update(zip(CAPTURED["mask"], tensors, strict=False))  # type: ignore[arg-type]
    _hook.core.classify((classes, options), _tensors.to_capsule, *_tensors.stream_and_threads(like))
    return classes


def _classify_each(
    info: Any, dims: Sequence[Any], like: Tensor, planes: Sequence[int], grid: Sequence[int], *function: Any
) -> tuple[Tensor, int]:
    program, tensors, *numbers = function
    each = []
    for sample in range(info.batch_size):
        own = [x if dim is None else x.select(dim, sample) for x, dim in zip(tensors, dims[4], strict=True)]
        each.append(torch.ops.foveal.classify.default(like, planes, grid, program, own, *numbers))
    return torch.stack(each) if each else _new_classes(like, [0, *planes], grid), 0


_OPERATOR = torch.library.custom_op(
    "foveal::classify",
    _classify,
    mutates_args=(),
    schema="(Tensor like, SymInt[] planes, SymInt[] grid, str program, Tensor[] tensors, SymInt[] integers, "
    "float[] floats) -> Tensor",
)
_OPERATOR.register_fake(_new_classes)
_OPERATOR.register_vmap(_classify_each)
