"""The decoder operator class: a forward pass over a padded cache."""

import math

from torch import Tensor

from foveal.compat.xformers.ops.fmha import _operators
from foveal.compat.xformers.ops.fmha.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask
from foveal.compat.xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "decoderF"
    OPERATOR = staticmethod(_operators.decoder)
    SUPPORTED_ATTN_BIAS_TYPES = (BlockDiagonalCausalWithOffsetPaddedKeysMask,)
    SUPPORTS_DROPOUT = False
    SUPPORTS_PARTIAL = False

    _has_backward = False

    @classmethod
    def operator_flop(
        cls, query: Tensor, key: Tensor, value: Tensor, seq_positions: Tensor, scale: float
    ) -> int:
        """For the arguments of `OPERATOR`. Only the keys in use count."""
        scores = int(seq_positions.sum()) * math.prod(query.shape[1:-1])
        return scores * (2 * query.shape[-1] + 2 * value.shape[-1])
