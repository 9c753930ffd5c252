"""Restates masks, score terms, scales and dropout as options for the extension module and the operators.

Conversions are torch operations outside our operator, so autograd and torch.compile see them.
"""

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal._runtime import _scalars
from foveal._runtime._tensors import check_tensor
from foveal.masks import ColumnMask


def normalised(options: Options, q: Tensor) -> Options:
    """Leaves out every None, and gives each tensor a name of its own. The core checks shapes and values."""
    flat = {name: value for name, value in options.items() if value is not None}
    if "column_mask" in flat:
        mask = flat["column_mask"]
        if not isinstance(mask, ColumnMask):
            raise TypeError(
                f"column_mask has type {type(mask).__name__}; it must be a foveal.masks.ColumnMask"
            )
        flat.update(column_mask=mask.hidden, column_causal=mask.causal, column_align=mask.align)
    if "mask" in flat:
        check_tensor(flat["mask"], "mask")
    if "bias" in flat:
        flat.update(_biases(flat["bias"]))
    if "alibi_slopes" in flat:
        flat["alibi_slopes"] = _constant(
            flat["alibi_slopes"], "alibi_slopes", "detach it, or learn a bias instead"
        )
    for name in ("k_scale", "v_scale"):
        if name in flat:
            flat[name] = cache_scale(flat[name], name, q)
    if "sinks" in flat:
        flat["sinks"] = _as_float32(flat["sinks"], "sinks")
    if "rng_state" in flat and not isinstance(flat["rng_state"], Tensor):
        flat["rng_state"] = _state_tensor(flat["rng_state"], q)
    return flat


def for_planning(options: Options, q: Tensor) -> Options:
    """Like `normalised`, for a call that will not run and so must not draw random numbers."""
    flat = normalised(options, q)
    if lacks_rng_state(flat):
        flat["rng_state"] = q.new_empty(2, dtype=torch.int64)
    return flat


def lacks_rng_state(options: Options) -> bool:
    probability = options.get("dropout_p", 0)
    # The core refuses a tensor, and comparing one would synchronise.
    return "rng_state" not in options and not isinstance(probability, Tensor) and probability != 0


def draw_rng_state(q: Tensor) -> Tensor:
    """PyTorch already makes its random operations follow seeds, checkpoints, compilers and graph replays."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)


def _biases(bias: object) -> Options:
    if not isinstance(bias, (tuple, list)):
        check_tensor(bias, "bias")
        return {"bias": bias}
    if len(bias) not in (1, 2):
        raise ValueError(f"bias holds {len(bias)} entries; it must be a tensor, or hold one or two")
    for index, entry in enumerate(bias):
        check_tensor(entry, f"bias[{index}]")
    return {"bias": bias[0]} if len(bias) == 1 else {"bias": bias[0], "second_bias": bias[1]}


def _as_float32(values: Tensor, name: str) -> Tensor:
    check_tensor(values, name)
    if not values.is_floating_point():
        raise TypeError(f"{name} has dtype {values.dtype}; it must be a floating-point tensor")
    return values.float()


def _constant(values: Tensor, name: str, remedy: str) -> Tensor:
    converted = _as_float32(values, name)
    if values.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad, but gets none; {remedy}")
    return converted


def cache_scale(scale: object, name: str, q: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return _constant(scale, name, "detach it")
    scale = _scalars.real(scale, name, "a float or a torch.Tensor")
    if not abs(scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {scale!r}; it must be finite in float32")
    # A fill carries the number as a kernel argument. A copy from the host would synchronise.
    return torch.full((), scale, dtype=torch.float32, device=q.device)


def _state_tensor(pair: object, q: Tensor) -> Tensor:
    wanted = "it must be an int64 tensor of shape [2], or a pair (seed, offset) of ints that fit in 64 bits"
    if not isinstance(pair, (tuple, list)):
        raise TypeError(f"rng_state has type {type(pair).__name__}; {wanted}")
    pair = tuple(_scalars.integer(number, "an entry of rng_state") for number in pair)
    if len(pair) != 2 or not all(-(2**63) <= number < 2**64 for number in pair):
        raise ValueError(f"rng_state is {pair!r}; {wanted}")
    seed, offset = (number if number < 2**63 else number - 2**64 for number in pair)
    # Fills carry the numbers as kernel arguments. A copy from the host would synchronise.
    state = torch.full((2,), seed, dtype=torch.int64, device=q.device)
    state[1:].fill_(offset)
    return state
