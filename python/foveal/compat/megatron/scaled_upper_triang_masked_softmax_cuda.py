"""Causal softmax."""

from torch import Tensor

from foveal.compat.megatron import _passes
from foveal.compat.megatron._passes import causal_backward as backward

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: _passes.Scale) -> Tensor:
    """Entries above the diagonal take no part, and give exactly 0."""
    return _passes.forward(input, None, scale_factor, causal=True)
