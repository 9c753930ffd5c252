"""A drop-in module for xFormers' attention. Its submodules have xFormers' names, such as `ops.fmha`."""

from foveal.compat.xformers import ops
from foveal.compat.xformers.ops.fmha import (
    _operators,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)

# The release whose interface this is. Clients choose their arguments by it.
__version__ = "0.0.35"

_on_install = _operators.register

__all__ = [
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "ops",
]
