"""Checks scalars before an operator's schema converts them, as the extension module does in a direct call.

A schema would take a number from a tensor, and so lose its gradient, and a flag from anything.
"""

from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor


def real(value: Any, name: str, wanted: str = "a float") -> float:
    if isinstance(value, (float, torch.SymFloat)) or _is_traced_size(value):
        return value
    if isinstance(value, bool) or not (isinstance(value, (Real, torch.SymInt)) or _is_traced_numpy(value)):
        refuse(value, name, wanted)
    return float(value)


def integer(value: Any, name: str, wanted: str = "an int") -> int:
    if (isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)) or _is_traced_size(value):
        return value
    whole = isinstance(value, Integral) or (
        _is_traced_numpy(value) and not torch.as_tensor(value).is_floating_point()
    )
    if isinstance(value, bool) or not whole:
        refuse(value, name, wanted)
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not (isinstance(value, (bool, torch.SymBool)) or _is_traced_size(value)):
        refuse(value, name, "True or False")
    return bool(value)


def optional_flag(value: Any, name: str) -> bool:
    """None is the default, as for every option of the core."""
    return value is True or (value is not None and flag(value, name))


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        refuse(value, name, "a str")
    return value


def refuse(value: object, name: str, wanted: str) -> NoReturn:
    raise TypeError(
        f"{name} is {'a tensor' if isinstance(value, Tensor) else repr(value)}; it must be {wanted}"
    )


def _is_traced_size(value: object) -> bool:
    """To torch.jit.trace, whatever is computed from a shape is a tensor."""
    return isinstance(value, Tensor) and torch.jit.is_tracing() and not value.requires_grad


def _is_traced_numpy(value: object) -> bool:
    """To torch.compile, a NumPy scalar is an array."""
    return torch.compiler.is_compiling() and type(value).__name__ == "ndarray"
