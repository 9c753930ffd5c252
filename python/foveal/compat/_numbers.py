"""Numbers as the replaced libraries take them."""

from typing import Any

import torch
from torch import Tensor


def number(value: Any) -> Any:
    """Their bindings read one from a tensor. That is still refused if it would lose a gradient."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    return value if value.requires_grad and torch.is_grad_enabled() else float(value)
