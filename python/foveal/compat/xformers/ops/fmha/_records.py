"""What the operator classes take and return."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal.compat.xformers.ops.fmha.attn_bias import AttentionBias


@dataclass
class Inputs:
    """The arguments of `memory_efficient_attention`. `is_partial` makes the LSE of an empty row -inf."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False
    use_alibi: bool = False
    alibi_mode: int = 0
    imp_mode: int = 0

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def get_output_dtype(self) -> torch.dtype:
        return self.output_dtype or self.query.dtype


@dataclass
class Context:
    """What a forward leaves for its backward. No head is padded, so the padded tensors are the plain ones."""

    lse: Tensor
    out: Tensor
    op_bw: Any = None
    rng_state: Tensor | None = None
    qkv_share_storage: bool = False
    q_padded: Tensor | None = None
    k_padded: Tensor | None = None
    v_padded: Tensor | None = None
    o_padded: Tensor | None = None


@dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None
