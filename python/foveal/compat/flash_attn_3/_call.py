"""What FlashAttention-3's functions share. They add `qv`, chunks and fp8 scales to FlashAttention-2's."""

from typing import Any, NamedTuple

from torch import Tensor

from foveal._attention._options import Options
from foveal._runtime import _scalars
from foveal._runtime._tensors import check_tensor
from foveal.compat import _stacked
from foveal.compat._axes import check_axes
from foveal.compat.flash_attn import _qv
from foveal.compat.flash_attn_3 import _chunks


class Additions(NamedTuple):
    qv: Tensor | None
    # 0 for no chunks
    chunk: int
    # q_scale, k_scale and v_scale, if given
    scales: Options

    def queries_advance(self, options: Options) -> bool:
        """Whether rotary embedding gives each query a position of its own, as it does under any mask."""
        return options["causal"] or "window" in options or self.chunk > 0


def additions(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    attention_chunk: int,
) -> Additions:
    """Checks them apart from `attend`, so that a refusal comes before any write to a cache."""
    check_tensor(q, "q")
    scales = {}
    for name, x, descale in zip("qkv", (q, k, v), descales, strict=True):
        if descale is not None:
            check_tensor(x, name)
            if x.dtype.itemsize != 1:
                raise ValueError(
                    f"{name}_descale is given, but {name} has dtype {x.dtype}; it must be None unless "
                    f"{name} is fp8"
                )
            scales[f"{name}_scale"] = descale
    if qv is not None:
        _qv.check(q, k, v, qv)
    chunk = 0 if attention_chunk is None else _scalars.integer(attention_chunk, "attention_chunk")
    return Additions(qv, max(chunk, 0), scales)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, added: Additions, with_lse: bool) -> Any:
    options = {name: value for name, value in options.items() if value is not None} | added.scales
    if added.chunk:
        options = _chunks.confined(options, q, k, added.chunk)
    if added.qv is not None:
        q, k, v = _qv.joined(q, k, v, added.qv, options)
    return _stacked.attention(q, k, v, **options, return_lse=with_lse)


def batch_size(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    if cu_seqlens_q is None:
        check_axes(q, "q", "B", "Sq", "Hq", "D")
        return q.shape[0]
    check_axes(q, "q", "total_q", "Hq", "D")
    check_axes(cu_seqlens_q, "cu_seqlens_q", "B + 1")
    return cu_seqlens_q.shape[0] - 1


def with_no_splits(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def delivered(result: Tensor, buffer: Tensor | None, name: str) -> Tensor:
    if buffer is None:
        return result
    check_axes(buffer, name, *result.shape)
    if buffer.dtype != result.dtype:
        raise TypeError(f"{name} has dtype {buffer.dtype}; it must be {result.dtype}")
    return buffer.copy_(result)
