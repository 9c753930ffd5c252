"""foveal as an attention back end of diffusers, under the names "foveal" and "foveal_fp8"."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    _AttentionBackendRegistry,
    _templated_context_parallel_attention,
    _wait_tensor,
)
from torch import Tensor

import foveal
from foveal._attention import _autocast, _explicit
from foveal._attention._options import Options
from foveal._attention._prepare import prepare
from foveal._runtime._strides import unexpanded
from foveal._runtime._tensors import check_tensor
from foveal.compat._flags import flag
from foveal.compat._numbers import number

__all__ = ["enable", "register"]

_NAME = "foveal"
_FP8_NAME = "foveal_fp8"


def register() -> None:
    """Lets `model.set_attention_backend` and `diffusers.attention_backend` take both names."""
    for name in _NAME, _FP8_NAME:
        if name.upper() not in AttentionBackendName.__members__:
            _add_name(name)
        _AttentionBackendRegistry.register(AttentionBackendName(name), supports_context_parallel=True)(
            _back_end(name == _FP8_NAME)
        )


def enable() -> None:
    """Registers the back ends, and makes "foveal" that of every model which has not been given another."""
    register()
    _AttentionBackendRegistry.set_active_backend(AttentionBackendName(_NAME))


def _add_name(name: str) -> None:
    """diffusers takes only members of this enumeration, and has no call that adds one."""
    names: Any = AttentionBackendName
    member = str.__new__(names, name)
    member._name_, member._value_ = name.upper(), name
    setattr(names, member.name, member)
    names._member_map_[member.name] = names._value2member_map_[name] = member
    names._member_names_.append(member.name)


def _back_end(fp8: bool) -> Callable[..., Any]:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        """Tensors are [B, S, H, D], and the LSE is [B, Sq, H]. diffusers reads the arguments' names."""
        is_causal, enable_gqa = flag(is_causal, "is_causal"), flag(enable_gqa, "enable_gqa")
        return_lse = flag(return_lse, "return_lse")
        _check_shapes(query, key, value, enable_gqa)
        if fp8 and torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
            raise ValueError(
                f'"{_FP8_NAME}" has no backward; run it under torch.no_grad(), or train with "{_NAME}"'
            )
        # As in diffusers' own back end, an axis of size 1 broadcasts.
        batch = max(x.shape[0] for x in (query, key, value))
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
        mask = None if attn_mask is None else _scores_mask(attn_mask, batch, key.shape[1])
        if _parallel_config is None:
            return _attend(query, key, value, _options(mask, dropout_p, is_causal, scale), return_lse, fp8)
        _check_parallel(_parallel_config, (query, key, value), mask, dropout_p, return_lse)
        query, key, value = _autocast.inputs(query, key, value)
        arguments = query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, return_lse
        return _templated_context_parallel_attention(
            *arguments,
            forward_op=_local_fp8_forward if fp8 else _local_forward,
            backward_op=_local_backward,
            _parallel_config=_parallel_config,
        )

    return attention


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool, fp8: bool) -> Any:
    if not fp8:
        results = foveal.attention(q, k, v, return_lse=return_lse, **options)
    else:
        results = _quantised(q, k, v, options).attend(return_lse=return_lse, **options)
    return (results[0], results[1].transpose(1, 2)) if return_lse else results


def _quantised(q: Tensor, k: Tensor, v: Tensor, options: Options) -> foveal.Quantised:
    """Masked padding may hold anything, which must not enter the keys' mean."""
    if "mask" in options:
        mask = options["mask"]
        seen = mask[(None,) * (4 - mask.dim())].any(2).any(1)[..., None, None]
        k, v = k.where(seen, 0), v.where(seen, 0)
    return foveal.quantise(q, k, v, centre="bias" not in options)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(tensor, name)
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [B, S, H, D]")
    if not enable_gqa and key.shape[2] != query.shape[2] and key.shape[2] != 1:
        raise ValueError(f"key has {key.shape[2]} heads and query has {query.shape[2]}; set enable_gqa")


def _scores_mask(mask: Tensor, batch: int, keys: int) -> Tensor:
    """diffusers reads two axes as [B, Sk] if their sizes allow it, and otherwise as [Sq, Sk]."""
    check_tensor(mask, "attn_mask")
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask has dtype {mask.dtype}; it must be torch.bool, or a float that is added")
    return mask[:, None, None] if mask.shape == (batch, keys) else mask


def _options(mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None) -> Options:
    options: Options = {"causal": is_causal, "align": "top_left"}
    options.update(scale=number(scale), dropout_p=number(dropout_p))
    if mask is not None:
        options["mask" if mask.dtype is torch.bool else "bias"] = (
            mask if mask.requires_grad else unexpanded(mask)
        )
    return options


def _check_parallel(
    config: Any, inputs: tuple[Tensor, ...], mask: Tensor | None, dropout_p: float, return_lse: bool
) -> None:
    """diffusers' exchanges would get these wrong without a word."""
    if config.context_parallel_config.ring_degree > 1:
        if mask is not None:
            raise ValueError(
                "attn_mask is given, but diffusers' ring would apply it to every rank's keys; use "
                "ulysses_degree alone"
            )
        if dropout_p:
            raise ValueError(f"dropout_p is {dropout_p}; with a ring it must be 0")
    if torch.is_grad_enabled():
        if mask is not None and mask.requires_grad:
            raise ValueError("attn_mask requires grad, but gets none under context parallelism; detach it")
        if return_lse and any(x.requires_grad for x in inputs):
            raise ValueError("return_lse is True, but context parallelism would drop the LSE's gradient")


@torch.compiler.disable
def _local_forward(
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    _save_ctx: bool,
    _parallel_config: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """One rank's call between diffusers' exchanges. The ring makes one for each rank's keys."""
    q, k, v = map(_wait_tensor, (query, key, value))
    q, k, v, options = prepare(q, k, v, _options(mask, dropout_p, is_causal, scale), "diffusers")
    trains = _save_ctx and any(ctx.needs_input_grad)
    out, lse, stats, residual = _explicit.forward_and_residual(q, k, v, trains, **options)
    if trains:
        ctx.save_for_backward(q, k, v, out, stats, residual)
        ctx.options, ctx.ring_degree = options, _parallel_config.context_parallel_config.ring_degree
    return (out, lse.transpose(1, 2)) if return_lse else out


@torch.compiler.disable
def _local_fp8_forward(
    ctx: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    **unused: Any,
) -> Any:
    q, k, v = map(_wait_tensor, (query, key, value))
    return _attend(q, k, v, _options(mask, dropout_p, is_causal, scale), return_lse, fp8=True)


@torch.compiler.disable
def _local_backward(ctx: Any, grad_out: Tensor, **ring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The ring gives one rank's keys and values, with the results over all of them."""
    grad_out = _wait_tensor(grad_out)
    if ring:
        # It passes the keys round one way and their gradients the other, which only two ranks survive.
        if ctx.ring_degree > 2:
            raise ValueError(
                f"ring_degree is {ctx.ring_degree}, at which diffusers' ring gives wrong gradients; to "
                "train, keep it at 2 or below and raise ulysses_degree"
            )
        tensors = [_wait_tensor(ring[name]) for name in ("query", "key", "value", "out")]
        return _explicit.backward(grad_out, *tensors, lse=ring["lse"].transpose(1, 2), **ctx.options)
    *tensors, stats, residual = ctx.saved_tensors
    return _explicit.backward(grad_out, *tensors, stats=stats, residual=residual, **ctx.options)
