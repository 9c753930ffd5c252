"""The cutlass operator classes. Their LSE is [sequences, H, M], with M padded by +inf to a multiple of 32."""

from foveal.compat.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF@foveal"
    VARLEN_LSE_PACKED = False


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB@foveal"
    VARLEN_LSE_PACKED = False
