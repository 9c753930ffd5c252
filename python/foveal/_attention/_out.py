"""Calls that write their result to the caller's tensor, `out`."""

import functools
from typing import Any

import torch
from torch import Tensor

from foveal import _torch
from foveal._attention import _buffers, _calls, _ops
from foveal._attention._options import LEARNABLE, Options, spoken
from foveal._attention._overlap import overlap, overlaps_itself
from foveal._runtime import _dispatch, _hook, _tensors
from foveal._runtime._dispatch import PLAIN_TYPES
from foveal._torch._untraced import untraced

_remembered_overlaps_itself = functools.lru_cache(maxsize=1024)(overlaps_itself)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    out_dtype: torch.dtype | None,
    return_lse: bool,
    options: Options,
) -> Tensor | tuple[Tensor, ...]:
    if _dispatch.can_skip(q, k, v, (out, *options.values())) and not options.get("return_max"):
        return _write(q, k, v, out, out_dtype, return_lse, options)
    # Compilers and transforms all follow a copy, while some misplace an operator's write to a view.
    for name, value in (("q", q), ("k", k), ("v", v)):
        _buffers.check_input(value, name)
    check(q, k, v, out, out_dtype, options)
    _check_form(q, v, out)
    result, *others = _ops.attention(q, k, v, out.dtype, return_lse, options)
    out.copy_(result)
    return (out, *others) if others else out


@untraced
def _write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    out_dtype: torch.dtype | None,
    return_lse: bool,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor]:
    if not _is_usual(q, k, v, out, out_dtype, options):
        check(q, k, v, out, out_dtype, options)
    lse = _buffers.new_results(q, v, None, True, 0, out)[1] if return_lse else None
    _calls.run(_hook.core.forward, (q, k, v, out, lse, None, None), options)
    _torch.increment_version((out,))
    return out if lse is None else (out, lse)


def _is_usual(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, out_dtype: torch.dtype | None, options: Options
) -> bool:
    """Whether an eager call clearly passes `check`, which takes three times as long."""
    if out_dtype is not None or torch.is_grad_enabled():
        return False
    try:
        storage = out.untyped_storage()
        for value in (q, k, v, *options.values()):
            if type(value) in PLAIN_TYPES and value.untyped_storage() is storage:
                return False
        return out.is_contiguous() and not out.is_neg() and out.data_ptr() != 0
    except (AttributeError, RuntimeError):
        return False


def check(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, out_dtype: torch.dtype | None, options: Options
) -> None:
    """All but out's shape, dtype and device, which the core checks."""
    _tensors.check_tensor(out, "out")
    if out_dtype is not None and out_dtype != out.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must match out_dtype ({out_dtype!r})")
    inputs = {"q": q, "k": k, "v": v, **options}
    if torch.is_grad_enabled():
        _refuse_gradients(inputs, out)
    compiling = torch.compiler.is_compiling()
    # The write would go to a temporary copy.
    if not compiling and (out.is_neg() or _torch.is_zero_tensor(out)):
        raise ValueError("out is a negated view or has no memory; it must be a plain tensor")
    if not out.is_contiguous():
        symbolic = compiling or type(out) is not Tensor
        if (overlaps_itself if symbolic else _remembered_overlaps_itself)(out.shape, out.stride()):
            raise ValueError(
                f"out overlaps itself: it has shape {list(out.shape)} and strides {list(out.stride())}, but "
                "every element needs its own memory"
            )
    # Where there are no addresses to compare, the inputs are read before `out` is written.
    addressed = not (compiling or out.is_meta or _torch.transforms_active()) and type(out) in PLAIN_TYPES
    for name, value in inputs.items():
        if value is out or (
            addressed
            and type(value) in PLAIN_TYPES
            and _torch.share_storage(value, out)
            and overlap(value, out)
        ):
            raise ValueError(f"out shares memory with {spoken(name)}, but it needs its own")


def _refuse_gradients(inputs: dict[str, Any], out: Tensor) -> None:
    for name in ("q", "k", "v", *LEARNABLE, "out"):
        value = out if name == "out" else inputs.get(name)
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"{spoken(name)} requires grad, but a call with out is not differentiable; leave out unset, "
                "or call it under torch.no_grad()"
            )


def _check_form(q: Tensor, v: Tensor, out: Tensor) -> None:
    """As the core does for a direct call. A copy would broadcast, convert and move."""
    if out.dtype not in (allowed := _tensors.result_dtypes(q)):
        raise TypeError(f"out has dtype {out.dtype}; it must be {' or '.join(map(str, allowed))}")
    shape = (*q.shape[:-1], v.shape[-1])
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must have shape {list(shape)}")
    if out.device != q.device:
        raise ValueError(f"out is on {out.device}; it must be on q's device ({q.device})")
