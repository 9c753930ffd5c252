"""Stands in for cuEquivariance's `triangle_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from foveal._attention import _autocast, _explicit
from foveal._operations._evoformer import evoformer_attention
from foveal._runtime import _tensors
from foveal.compat._flags import flag
from foveal.compat._numbers import number

__all__ = ["CUEQ_TRIATTN_FALLBACK_THRESHOLD", "triangle_attention"]

# Callers keep to plain PyTorch up to this length.
CUEQ_TRIATTN_FALLBACK_THRESHOLD = 0

_MASKED_LOGIT = -1e9
# The weight of a logit above that one, in units of a masked key's: more than any count of keys.
_OUTWEIGHING = 2.0**40
# An LSE of logits that are this much larger is their maximum, to 1e-8 a unit of log(keys).
_SHARPENING = 2.0**27


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """softmax(scale * q @ k^T + bias) @ v, in which a masked key's logit is replaced by -1e9.

    Args:
        q: [B, N, H, Q, D]. Leading axes of size 1 may be left out, here and in the other tensors.
        k, v: [B, N, H, K, D].
        bias: [B, 1, H, Q, K].
        mask: [B, N, 1, 1, K]. True, or any number but 0, keeps a key. A row that keeps none gets the mean of
            v, and gives a gradient to v alone.
        scale: Defaults to D ** -0.5.
        return_aux: Also returns each row's LSE and largest logit, float32 [B, N, H, Q] with no gradient.
        kv_lengths: [B, N, 1, 1, 1], in place of `mask`: how many leading keys each row keeps. All the results
            of a row that keeps none are 0.

    Returns:
        [B, N, H, Q, D], a transposed view of [B, N, Q, H, D]; with `return_aux`, (out, lse, max).
    """
    q, k, v = (_five_axes(x, name).transpose(2, 3) for x, name in ((q, "q"), (k, "k"), (v, "v")))
    q, k, v = _autocast.inputs(q, k, v)
    bias = _five_axes(bias, "bias")
    if bias.dtype != q.dtype:
        bias = bias.float()
    kept, scale = _kept_keys(mask, kv_lengths, k), number(scale)

    biases = [bias] if kept is None else [bias, _key_bias(kept)]
    out = evoformer_attention(q, k, v, biases, scale=scale).transpose(2, 3)
    # No added bias can replace a logit: -inf and gradients would pass through it. So masked keys are left
    # out above, and join here.
    masked = ~kept if kept is not None and mask is not None and k.shape[2] else None
    if masked is not None:
        out = _with_masked_keys(out, v, bias, masked)
    if not flag(return_aux, "return_aux"):
        return out
    return out, *(_lse(q, k, v, biases, masked, scale, factor) for factor in (1.0, _SHARPENING))


def _five_axes(tensor: Tensor, name: str) -> Tensor:
    _tensors.check_tensor(tensor, name)
    if tensor.dim() > 5:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have at most five axes")
    return tensor[(None,) * (5 - tensor.dim())]


def _kept_keys(mask: Tensor | None, kv_lengths: Tensor | None, k: Tensor) -> Tensor | None:
    """bool [B or 1, N or 1, 1, 1, K]."""
    if mask is not None and kv_lengths is not None:
        raise ValueError("mask and kv_lengths are both given; give at most one")
    if mask is not None:
        return _per_row(mask, "mask", k, k.shape[2]).bool().expand(-1, -1, -1, -1, k.shape[2])
    if kv_lengths is not None:
        return torch.arange(k.shape[2], device=k.device) < _per_row(kv_lengths, "kv_lengths", k, 1)
    return None


def _per_row(tensor: Tensor, name: str, k: Tensor, size: int) -> Tensor:
    rows, wanted = _five_axes(tensor, name), (*k.shape[:2], 1, 1, size)
    if any(found != 1 and found != full for found, full in zip(rows.shape, wanted, strict=True)):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must broadcast to {list(wanted)}")
    if rows.device != k.device:
        raise ValueError(f"{name} is on {rows.device}; it must be on k's device ({k.device})")
    return rows


def _key_bias(kept: Tensor) -> Tensor:
    return torch.full_like(kept, -math.inf, dtype=torch.float32).masked_fill(kept, 0)


def _with_masked_keys(out: Tensor, v: Tensor, bias: Tensor, masked: Tensor) -> Tensor:
    """Masked keys weigh alike, and count only in rows where no kept key has a logit above theirs.

    Near -1e9, float32 has steps of 64. So the bias alone says whether a kept logit is above, level or below.
    """
    count = masked.sum(-1, dtype=torch.float32)
    with _autocast.disabled(v):
        bias = bias.detach().float()
        weights = torch.where(bias > _MASKED_LOGIT, _OUTWEIGHING, (bias == _MASKED_LOGIT).float())
        rivals = torch.einsum("bnhqk,bnk->bnhq", weights, (~masked)[:, :, 0, 0].float())
    share = (count / (count + rivals).clamp(min=1)).where(rivals < _OUTWEIGHING, 0)
    total = v.transpose(2, 3).where(masked.mT, 0).sum(3, keepdim=True, dtype=torch.float32)
    mean = total / count.clamp(min=1)[..., None]
    return out.lerp(mean.to(out.dtype), share[..., None].to(out.dtype))


@torch.compiler.disable
@torch.no_grad()
def _lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: list[Tensor],
    masked: Tensor | None,
    scale: float | None,
    factor: float,
) -> Tensor:
    """LSE(factor * logits) / factor, or 0 for an empty row. The kernels keep no exact maximum."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    biases = [factor * bias.float() for bias in biases]
    _, lse, _ = _explicit.forward(q, k, v, bias=biases, scale=factor * scale, two_batch_axes=True)
    if masked is not None:
        lse = lse.logaddexp(masked.sum(-1, dtype=torch.float32).log() + factor * _MASKED_LOGIT)
    return lse.masked_fill(lse.isneginf(), 0) / factor
