"""`torch.nn.attention.flex_attention` on foveal's kernels. It needs no torch.compile.

Block masks are PyTorch's own, so either side takes the other's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as _theirs
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, and_masks, noop_mask, or_masks

from foveal import masks
from foveal._attention._api import attention
from foveal._attention._buffers import check_input
from foveal._functions._program import traced
from foveal.masks._arguments import check_count
from foveal.masks._blocks import CELL, block_sides, classify

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

_Function = Callable[..., Tensor]
_PARTIAL, _WHOLE = 1, 2
# A block of this size stands for all, whatever lengths its mask says that it has.
_ENDLESS = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function | None = None,
    block_mask: BlockMask | masks.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As PyTorch's, on [B, H, S, D]. `kernel_options` only tune its kernels, and are ignored."""
    for name, x in ("query", query), ("key", key), ("value", value):
        check_input(x, name)
        if x.dim() != 4:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [B, H, S, D]")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; pass enable_gqa=True")
    if return_lse and return_aux is not None:
        raise ValueError(
            "return_lse and return_aux are both given; pass return_aux=AuxRequest(lse=True) alone"
        )
    if key.shape[0] == value.shape[0] == 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    with_lse = return_lse if return_aux is None else return_aux.lse
    with_max = return_aux is not None and return_aux.max_scores
    results = attention(
        *(x.transpose(1, 2) for x in (query, key, value)),
        scale=scale,
        score_mod=score_mod,
        return_lse=with_lse,
        return_max=with_max,
        **_mask_options(block_mask, query, key),
    )
    out, *others = results if with_lse or with_max else (results,)
    # PyTorch lays the result out like the query.
    out = out.transpose(1, 2) if query.stride(1) < query.stride(2) else out.transpose(1, 2).contiguous()
    if return_aux is not None:
        return out, AuxOutput(others[0] if with_lse else None, others[-1] if with_max else None)
    return (out, *others) if return_lse else out


def create_block_mask(
    mask_mod: _Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> BlockMask:
    """As PyTorch's, but with no [Q_LEN, KV_LEN] tensor if the blocks are multiples of 64."""
    sides = block_sides(BLOCK_SIZE, "BLOCK_SIZE")
    planes = [1 if size is None else size for size in (B, H)]
    for name, count in zip(("B", "H", "Q_LEN", "KV_LEN"), (*planes, Q_LEN, KV_LEN), strict=True):
        check_count(name, count)
    place = torch.device(
        (torch.accelerator.current_accelerator(check_available=True) or "cpu") if device is None else device
    )
    if sides[0] % CELL or sides[1] % CELL:
        return _theirs.create_block_mask(mask_mod, B, H, Q_LEN, KV_LEN, place, BLOCK_SIZE)
    classes = classify(traced(mask_mod, "mask", place), (*sides, Q_LEN, KV_LEN), planes[0], planes[1], place)
    # To PyTorch, a block that reaches past the end is never full.
    classes[:, :, Q_LEN // sides[0] :].clamp_(max=_PARTIAL)
    classes[..., KV_LEN // sides[1] :].clamp_(max=_PARTIAL)
    partial, whole = classes == _PARTIAL, classes == _WHOLE
    mask = BlockMask.from_kv_blocks(
        *_listed(partial),
        *_listed(whole),
        BLOCK_SIZE=sides,
        mask_mod=mask_mod,
        seq_lengths=(Q_LEN, KV_LEN),
        # PyTorch would first make the tables again, in a way that an exported program cannot save.
        compute_q_blocks=False,
    )
    mask.q_num_blocks, mask.q_indices = _listed(partial.mT)
    mask.full_q_num_blocks, mask.full_q_indices = _listed(whole.mT)
    return mask


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    indices = chosen.byte().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32).contiguous(), indices.int().contiguous()


def _mask_options(mask: BlockMask | masks.BlockMask | None, query: Tensor, key: Tensor) -> dict[str, Any]:
    if mask is None or isinstance(mask, masks.BlockMask):
        return {"block_mask": mask}
    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask has type {type(mask).__name__}; make one with create_block_mask")
    function = None if mask.mask_mod is noop_mask else mask.mask_mod
    sides, lengths = tuple(mask.BLOCK_SIZE), (query.shape[2], key.shape[2])
    if sides == (_ENDLESS, _ENDLESS):
        return {"mask_mod": function}
    if tuple(mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} keys, but the "
            f"call has {lengths[0]} and {lengths[1]}; make one of that size"
        )
    rows = (lengths[0] + sides[0] - 1) // sides[0]
    if mask.kv_indices.shape[-2] < rows:
        raise ValueError(
            f"block_mask has {mask.kv_indices.shape[-2]} blocks of {sides[0]} queries, but {lengths[0]} "
            f"queries make {rows}; after slicing a mask, set its seq_lengths"
        )
    lists = {"block_mask": mask.kv_indices, "block_counts": mask.kv_num_blocks[..., None]}
    if mask.full_kv_indices is not None and mask.full_kv_num_blocks is not None:
        lists |= {
            "block_whole_indices": mask.full_kv_indices,
            "block_whole_counts": mask.full_kv_num_blocks[..., None],
        }
    lists = {name: _for_call(x, query)[:, :, :rows] for name, x in lists.items()}
    if sides[0] % CELL or sides[1] % CELL:
        return {"mask_mod": _as_function(list(lists.values()), sides, function, query, key)}
    tensors = {name: x[..., 0] if name.endswith("counts") else x for name, x in lists.items()}
    values = {} if function is None else traced(function, "mask", query.device)
    tensors |= {name: values.pop(name) for name in list(values) if isinstance(values[name], Tensor)}
    return {"block_mask": masks.BlockMask(tensors, {"block_grid": (*sides, *lengths), **values})}


def _for_call(x: Tensor, query: Tensor) -> Tensor:
    """[B or 1, H or 1, query blocks, n]. PyTorch takes a sequence and a head modulo the mask's counts."""
    x = x[(None,) * (4 - x.dim())]
    for axis in 0, 1:
        if x.shape[axis] != 1 and x.shape[axis] != query.shape[axis]:
            x = x.index_select(axis, torch.arange(query.shape[axis], device=x.device) % x.shape[axis])
    return x


def _as_function(
    lists: list[Tensor], sides: tuple[int, ...], function: _Function | None, query: Tensor, key: Tensor
) -> _Function:
    """The kernels walk no such blocks, so each pair looks its block up in a table."""
    columns = (key.shape[2] + sides[1] - 1) // sides[1]
    table = lists[0].new_zeros(*lists[0].shape[:3], columns + 1, dtype=torch.uint8)
    for kind, indices, counts in zip((_PARTIAL, _WHOLE), lists[::2], lists[1::2], strict=False):
        in_use = (torch.arange(indices.shape[3], device=indices.device) < counts) & (indices >= 0)
        table = table.scatter(3, indices.long().clamp(max=columns).where(in_use, columns), kind)
    table = table.expand(*query.shape[:2], -1, -1)

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        kind = table[b, h, i // sides[0], j // sides[1]]
        return (
            kind > 0 if function is None else (kind == _WHOLE) | ((kind == _PARTIAL) & function(b, h, i, j))
        )

    return visible
