"""Stands in for `paddle.nn.functional.flash_attention`, for Paddle's tensors and for PyTorch's.

Neither framework is imported until one of its tensors is passed.
"""

from foveal.compat.paddle import kernels
from foveal.compat.paddle._functional import (
    flash_attention,
    flash_attn_qkvpacked,
    flash_attn_unpadded,
    flash_attn_varlen_qkvpacked,
    flashmask_attention,
    scaled_dot_product_attention,
)

__all__ = [
    "flash_attention",
    "flash_attn_qkvpacked",
    "flash_attn_unpadded",
    "flash_attn_varlen_qkvpacked",
    "flashmask_attention",
    "kernels",
    "scaled_dot_product_attention",
]
