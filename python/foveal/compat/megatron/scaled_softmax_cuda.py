"""Softmax with no mask."""

from torch import Tensor

from foveal.compat.megatron import _passes
from foveal.compat.megatron._passes import backward

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: _passes.Scale) -> Tensor:
    return _passes.forward(input, None, scale_factor)
