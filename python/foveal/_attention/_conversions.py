"""Turns what a caller may give for an option into what the extension module and the operators take.

Each function takes the value, the option's name and q. It returns the new value, or a dict where one keyword
becomes several options. These are torch operations outside our operator, so autograd and torch.compile see
them. The core checks shapes and values.
"""

from typing import Any

import torch
from torch import Tensor

from foveal._functions._program import traced
from foveal._runtime import _scalars
from foveal._runtime._strides import widened
from foveal._runtime._tensors import check_tensor
from foveal.masks import BlockMask, ColumnMask


def tensor(value: Tensor, name: str, q: Tensor) -> Tensor:
    check_tensor(value, name)
    return value


def flag(value: object, name: str, q: Tensor) -> bool:
    return _scalars.flag(value, name)


def float32(values: Tensor, name: str, q: Tensor) -> Tensor:
    check_tensor(values, name)
    if not values.is_floating_point():
        raise TypeError(f"{name} has dtype {values.dtype}; it must be a floating-point tensor")
    return values.float()


def column_mask(mask: object, name: str, q: Tensor) -> dict[str, object]:
    if not isinstance(mask, ColumnMask):
        raise TypeError(f"{name} has type {type(mask).__name__}; it must be a foveal.masks.ColumnMask")
    fields = {name: mask.hidden, "column_causal": mask.causal, "column_align": mask.align}
    return fields if mask.ranks is None else {**fields, "column_ranks": mask.ranks}


def score_mod(function: Any, name: str, q: Tensor) -> dict[str, object]:
    return traced(function, "score", q.device)


def mask_mod(function: Any, name: str, q: Tensor) -> dict[str, object]:
    return traced(function, "mask", q.device)


def block_mask(mask: object, name: str, q: Tensor) -> dict[str, object]:
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"{name} has type {type(mask).__module__}.{type(mask).__name__}; it must be a "
            "foveal.masks.BlockMask. foveal.compat.flex takes PyTorch's"
        )
    return {**mask._tensors, **mask._values}


def block_mask_and_function(mask: object, function: Any, q: Tensor) -> dict[str, object]:
    """A call has one mask function, so a block mask's own joins the caller's, and its classes are void."""
    options = block_mask(mask, "block_mask", q)
    function_options = traced(function, "mask", q.device, within=options)
    return function_options if "block_classes" in options else options | function_options


def biases(bias: object, name: str, q: Tensor) -> object:
    if not isinstance(bias, (tuple, list)):
        return _bias(bias, name, q)
    if len(bias) not in (1, 2):
        raise ValueError(f"{name} holds {len(bias)} entries; it must be a tensor, or hold one or two")
    first, *second = (_bias(entry, f"{name}[{index}]", q) for index, entry in enumerate(bias))
    return {name: first, "second_bias": second[0]} if second else first


def _bias(values: Any, name: str, q: Tensor) -> object:
    """Beside fp8 queries the kernels read a bias in bfloat16 or float32, and only float32 holds a float16."""
    check_tensor(values, name)
    return widened(values) if q.dtype is torch.float8_e4m3fn and values.dtype is torch.float16 else values


def alibi_slopes(slopes: Tensor, name: str, q: Tensor) -> Tensor:
    return _constant(slopes, name, q, "detach it, or learn a bias instead")


def cache_scale(scale: object, name: str, q: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return _constant(scale, name, q, "detach it")
    scale = _scalars.real(scale, name, "a float or a torch.Tensor")
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {scale!r}; it must be finite in float32")
    # A fill carries the number as a kernel argument. A copy from the host would synchronise.
    return torch.full((), scale, dtype=torch.float32, device=q.device)


def rng_state(pair: object, name: str, q: Tensor) -> Tensor:
    if isinstance(pair, Tensor):
        return pair
    wanted = "it must be an int64 tensor of shape [2], or a pair (seed, offset) of ints that fit in 64 bits"
    if not isinstance(pair, (tuple, list)):
        raise TypeError(f"{name} has type {type(pair).__name__}; {wanted}")
    pair = tuple(_scalars.integer(number, f"an entry of {name}") for number in pair)
    if len(pair) != 2 or not all(-(2**63) <= number < 2**64 for number in pair):
        raise ValueError(f"{name} is {pair!r}; {wanted}")
    seed, offset = (number if number < 2**63 else number - 2**64 for number in pair)
    # Fills carry the numbers as kernel arguments. A copy from the host would synchronise.
    state = torch.full((2,), seed, dtype=torch.int64, device=q.device)
    state[1:].fill_(offset)
    return state


def _constant(values: Tensor, name: str, q: Tensor, remedy: str) -> Tensor:
    converted = float32(values, name, q)
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but gets none; {remedy}")
    return converted
