"""Softmax under a mask that replaces logits by -10000, with its own rule for hidden rows."""

from torch import Tensor

from foveal.compat.megatron import _passes
from foveal.compat.megatron._passes import backward

__all__ = ["backward", "forward"]


def forward(input: Tensor, mask: Tensor, scale_factor: _passes.Scale) -> Tensor:
    """A byte of `mask` that equals 1 hides. A row whose largest logit is below -9999.9 gives zeros."""
    return _passes.forward(input, mask, scale_factor, "megatron_generic")
