"""The flash operator classes."""

from torch import Tensor

from foveal.compat._flags import flag
from foveal.compat.xformers.ops.fmha import _operators
from foveal.compat.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa2F@foveal"
    OPERATOR = staticmethod(_operators.flash_fwd)

    @classmethod
    def operator_flop(
        cls,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        p: float,
        softmax_scale: float,
        is_causal: bool,
        *others: object,
    ) -> int:
        """For the arguments of `OPERATOR`. A causal mask halves the count, and a window is ignored."""
        per_score = 2 * query.shape[-1] + 2 * value.shape[-1]
        return _flop(query, value, cu_seqlens_q, cu_seqlens_k, is_causal, per_score)


class BwOp(AttentionBwOpBase):
    NAME = "fa2B@foveal"
    OPERATOR = staticmethod(_operators.flash_bwd)

    @classmethod
    def operator_flop(
        cls,
        dout: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        softmax_lse_: Tensor,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_k: Tensor | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        p: float,
        softmax_scale: float,
        is_causal: bool,
        *others: object,
    ) -> int:
        """For the arguments of `OPERATOR`. A causal mask halves the count, and a window is ignored."""
        per_score = 6 * query.shape[-1] + 4 * value.shape[-1]
        return _flop(query, value, cu_seqlens_q, cu_seqlens_k, is_causal, per_score)


def _flop(
    q: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    causal: bool,
    per_score: int,
) -> int:
    queries, keys = (
        [x.shape[1]] * len(x) if boundaries is None else boundaries.diff().tolist()
        for x, boundaries in ((q, cu_seqlens_q), (v, cu_seqlens_k))
    )
    total = sum(rows * columns for rows, columns in zip(queries, keys, strict=True)) * v.shape[-2] * per_score
    return total // 2 if flag(causal, "is_causal") else total
