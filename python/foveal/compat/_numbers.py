"""Numbers as the replaced libraries take them."""

from typing import Any

from torch import Tensor


def number(value: Any) -> Any:
    """Their bindings read one from a tensor. That is still refused if it would lose a gradient."""
    readable = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    return float(value) if readable else value
