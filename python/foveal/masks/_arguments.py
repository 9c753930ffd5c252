"""Checks and conversions of the mask builders' arguments."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from foveal import _torch

Device = torch.device | str | int
Integers = Tensor | Sequence[int] | Sequence[Sequence[int]]
Window = tuple[int | None, int | None]

# The end of an interval that takes in all later queries, however many there are.
NO_END = 2**31 - 1


def check_count(name: str, value: object, *, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_query_length(query_length: int, most: int, what: str) -> None:
    check_count("query_length", query_length)
    if query_length > most:
        raise ValueError(f"query_length must be at most the number of {what}, {most}, not {query_length}")


def check_causal(causal: object) -> None:
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, not {causal!r}")


def check_indices(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {type(value).__name__}")
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {value.dtype}")


def is_readable(values: Tensor) -> bool:
    """Whether Python can branch on `values` without waiting for a device or fixing a traced program."""
    return values.is_cpu and not torch.compiler.is_compiling()


def require(holds: Tensor, message: str, values: Tensor) -> None:
    """Refuses `values` unless `holds`, of the same shape, is all true. Never waits for a device."""
    if not is_readable(holds):
        _torch.assert_async(holds.all(), message)
    elif not holds.all():
        row, index = (~holds).nonzero()[0].tolist()
        place = f"index {index} of row {row}" if len(holds) > 1 else f"index {index}"
        raise ValueError(f"{message}; found {int(values.expand_as(holds)[row, index])} at {place}")


def as_tensor(name: str, value: object, *, ragged: bool = False) -> Tensor:
    """With `ragged`, zeros fill out the shorter rows of a list of lists."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(f"{name} must be a tensor or a list, not {type(value).__name__}")
    rows: Sequence[Any] = value
    if len(rows) > 0 and all(map(is_row, rows)):
        sizes = [len(row) for row in rows]
        shortest, longest = min(sizes), max(sizes)
        if not ragged and shortest != longest:
            raise ValueError(f"the rows of {name} must be equally long, not {shortest} to {longest} long")
        rows = [
            [*(row.tolist() if isinstance(row, Tensor) else row), *[0] * (longest - len(row))] for row in rows
        ]
    try:
        tensor = torch.tensor(rows, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a list of numbers, or a list of such lists ({error})") from None
    return tensor if tensor.numel() > 0 else tensor.long()


def is_row(value: object) -> bool:
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) == 1


def as_rows(name: str, value: object, *, ragged: bool = False) -> Tensor:
    """Integers of shape [n] or [batch, n], as int64 [batch or 1, n]."""
    tensor = as_tensor(name, value, ragged=ragged)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.ndim not in (1, 2):
        raise ValueError(f"{name} must be [n] or [batch, n], not {list(tensor.shape)}")
    return (tensor if tensor.ndim == 2 else tensor[None]).long()


def as_counts(name: str, value: object) -> Tensor:
    """Like `as_rows`, for lengths."""
    counts = as_rows(name, value, ragged=True)
    require(counts >= 0, f"{name} must not be negative", counts)
    return counts.clamp(max=NO_END)


def per_sequence(name: str, value: object, like: Tensor, like_name: str = "document_ids") -> Tensor | int:
    """A count for all sequences or for each, made to broadcast with `like`, which is [batch or 1, tokens]."""
    if not isinstance(value, (Tensor, list, tuple, range)):
        check_count(name, value)
        return min(value, NO_END)  # type: ignore[call-overload]
    tensor = as_tensor(name, value)
    if tensor.ndim > 1:
        raise ValueError(f"{name} must be an int or [batch], not {list(tensor.shape)}")
    counts = as_counts(name, tensor.reshape(-1)).T
    check_batch(name, counts, like, like_name)
    return move(counts, like.device)


def check_batch(name: str, rows: Tensor, like: Tensor, like_name: str = "document_ids") -> None:
    if len(rows) != 1 and len(like) != 1 and len(rows) != len(like):
        raise ValueError(
            f"{name} has batch size {len(rows)} and {like_name} {len(like)}; they must match or be 1"
        )


def window_sides(window: object) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be (left, right), each an int or None for no limit, not {window!r}")
    left, right = (NO_END if side is None else side for side in window)
    check_count("window's left side", left)
    check_count("window's right side", right)
    return min(left, NO_END), min(right, NO_END)


def choose_device(device: Device | None, *arguments: object) -> torch.device:
    """`device` if given; else that of the tensors among `arguments`, where any other outranks the CPU."""
    if device is not None:
        return torch.device(device)
    devices = [argument.device for argument in arguments if isinstance(argument, Tensor)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def move(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy to the host has to be waited for; one from it does not.
    return tensor.to(device, non_blocking=tensor.is_cpu)
