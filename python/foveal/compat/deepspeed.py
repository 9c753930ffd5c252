"""Stands in for `deepspeed.ops.deepspeed4science` and its module `evoformer_attn`."""

import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._attention import _buffers, _explicit
from foveal._operations._evoformer import evoformer_attention
from foveal._runtime import _tensors
from foveal.compat import _install
from foveal.compat._flags import flag

__all__ = ["DS4Sci_EvoformerAttention", "EvoformerFusedAttention", "attention_bwd"]

_LSE_ALIGNMENT = 32


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """softmax(Q @ K^T / sqrt(D) + biases[0] + biases[1]) @ V, for Q, K and V of shape [B, N, L, H, D].

    The usual biases are [B, N, 1, 1, L] and [B, 1, H, L, L]. Either may be None or left out.
    """
    return evoformer_attention(Q, K, V, biases)


class EvoformerFusedAttention:
    @staticmethod
    def apply(
        q: Tensor, k: Tensor, v: Tensor, bias1: Tensor | None = None, bias2: Tensor | None = None
    ) -> Tensor:
        return evoformer_attention(q, k, v, (_if_given(bias1), _if_given(bias2)))


def _attention(
    Q: Tensor, K: Tensor, V: Tensor, bias1: Tensor | None, bias2: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The forward without autograd. An empty bias is an absent one.

    Returns the output and the LSE, which is [B * N, H, L rounded up to 32] and padded with +inf.
    """
    out, lse, _ = _explicit.forward(Q, K, V, **_options(Q, bias1, bias2))
    padding = -lse.shape[-1] % _LSE_ALIGNMENT
    return out, torch.nn.functional.pad(lse.flatten(0, 1), (0, padding), value=math.inf)


@torch.no_grad()
def attention_bwd(
    dO: Tensor,
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    O: Tensor,  # noqa: E741
    lse: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    bias1_grad: bool = True,
    bias2_grad: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of Q, K, V and the biases, given the results of `_attention`.

    That of a bias that is absent or not wanted is an empty tensor.
    """
    options = _options(Q, bias1, bias2)
    # Beside a padded row's -1e9, a float32 LSE has lost log(L). Repeating the forward recovers it, and
    # what rounding took off O.
    _tensors.check_tensor(O, "O")
    _, own_lse, stats, residual = _explicit.forward_and_residual(Q, K, V, out_dtype=O.dtype, **options)
    stats[..., 1] += (_without_padding(lse, own_lse.shape) - own_lse).nan_to_num(0, 0, 0)

    biases = _if_given(bias1), _if_given(bias2)
    first, second = (
        _buffers.new_gradient(bias, dO.dtype) if wanted and bias is not None else None
        for bias, wanted in zip(
            biases, (flag(bias1_grad, "bias1_grad"), flag(bias2_grad, "bias2_grad")), strict=True
        )
    )
    buffers = (second, None) if biases[0] is None else (first, second)
    grads = _explicit.backward(dO, Q, K, V, O, stats=stats, residual=residual, grad_bias=buffers, **options)
    absent = dO.new_empty(0)
    return *grads, absent if first is None else first, absent if second is None else second


def _on_install() -> None:
    """A client that finds a package named deepspeed goes on to ask whether it is in use."""
    if importlib.util.find_spec("deepspeed") is None:
        vars(_install._package("deepspeed.comm.comm"))["is_initialized"] = lambda: False
        vars(_install._package("deepspeed.checkpointing"))["is_configured"] = lambda: False


def _if_given(bias: Tensor | None) -> Tensor | None:
    return None if isinstance(bias, Tensor) and bias.shape == (0,) else bias


def _options(q: Tensor, *biases: Tensor | None) -> dict[str, Any]:
    _tensors.check_tensor(q, "Q")
    if q.dim() != 5:
        raise ValueError(f"Q has shape {list(q.shape)}; it must be [B, N, L, H, D]")
    given = [bias for bias in biases if _if_given(bias) is not None]
    return {"two_batch_axes": True, "bias": given or None}


def _without_padding(lse: Tensor, shape: torch.Size) -> Tensor:
    _tensors.check_tensor(lse, "lse")
    batch, rows, heads, length = shape
    if lse.shape[:-1] != (batch * rows, heads) or lse.shape[-1] < length:
        raise ValueError(
            f"lse has shape {list(lse.shape)}; it must be [B * N, H, L or more] = "
            f"[{batch * rows}, {heads}, {length} or more]"
        )
    return lse[..., :length].unflatten(0, (batch, rows))
