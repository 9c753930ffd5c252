"""Softmax under a mask that replaces logits by -10000."""

from torch import Tensor

from foveal.compat.megatron import _passes
from foveal.compat.megatron._passes import backward

__all__ = ["backward", "forward", "get_batch_per_block"]


def forward(input: Tensor, mask: Tensor, scale_factor: _passes.Scale) -> Tensor:
    """A byte of `mask` that equals 1 hides. A row whose largest logit is -10000 gives zeros."""
    return _passes.forward(input, mask, scale_factor, "megatron")


def get_batch_per_block(query_seq_len: int, key_seq_len: int, batches: int, attn_heads: int) -> int:
    """The rows in a block of the original kernel, by which callers choose between it and plain PyTorch."""
    width = 1 << (max(key_seq_len, 1) - 1).bit_length()
    return 128 // min(width, 32) * (2 if width <= 128 else 1)
