"""foveal.merge, and the operator that carries it where PyTorch must see the call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _native
from foveal._runtime import _dispatch, _hook, _tensors
from foveal._torch._untraced import untraced

_GROUP = _native.max_merge_parts


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over disjoint sets of keys into the result over all of them.

    The arithmetic is float32. A row whose lse is -inf counts for nothing, whatever its out holds, and gets no
    gradient. If the attention has sinks, give them to one part only.

    Args:
        outs: A list or tuple of [B, S, H, D] or [total, H, D] tensors, all float16, bfloat16 or float32.
        lses: For each of them, float32 [B, H, S] or [H, total], as `attention` returns it.

    Returns:
        (out, lse), with the shapes and dtypes of one part. Both are differentiable. A row that is empty in
        every part has out 0 and lse -inf.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or device is wrong, or the two lists do not pair up.
    """
    if not (isinstance(outs, (list, tuple)) and isinstance(lses, (list, tuple))):
        name, value = ("lses", lses) if isinstance(outs, (list, tuple)) else ("outs", outs)
        raise TypeError(
            f"{name} has type {type(value).__name__}; it must be a list or tuple of tensors, such as "
            "unbind() makes of stacked parts"
        )
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs holds {len(outs)} parts and lses {len(lses)}; they must hold equally many, at least one"
        )
    if _skips_dispatcher(outs, lses):
        return _run(outs, lses)
    _check_alike(outs, lses)
    _dispatch.refuse_transforms("foveal.merge", *outs, *lses)
    return torch.ops.foveal.merge.default(outs, lses)


def _skips_dispatcher(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> bool:
    grad_mode = torch.is_grad_enabled()
    for tensor in (*outs, *lses):
        if type(tensor) is not Tensor or (grad_mode and tensor.requires_grad):
            return False
    return _dispatch.can_skip(outs[0], outs[0], outs[0])


def _check_alike(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    """For parts that the core does not see side by side: fake ones, and those of different groups."""
    for name, tensors in (("outs", outs), ("lses", lses)):
        first = tensors[0]
        for index, tensor in enumerate(tensors):
            _tensors.check_tensor(tensor, f"{name}[{index}]")
            if tensor.dtype != first.dtype:
                raise TypeError(
                    f"{name}[{index}] has dtype {tensor.dtype}; it must be {first.dtype} like {name}[0]"
                )
            if tensor.device != outs[0].device:
                raise ValueError(
                    f"{name}[{index}] is on {tensor.device}; it must be on {outs[0].device} like outs[0]"
                )
            if tensor.shape != first.shape:
                raise ValueError(
                    f"{name}[{index}] has shape {list(tensor.shape)}; it must be {list(first.shape)} like "
                    f"{name}[0]"
                )


def _new_results(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    contiguous = torch.contiguous_format
    try:
        out = torch.empty_like(outs[0], dtype=dtype, memory_format=contiguous)
        return out, torch.empty_like(lses[0], memory_format=contiguous)
    except RuntimeError:
        _check_alike(outs, lses)
        raise


@untraced
def _run(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    if len(outs) > _GROUP:
        _check_alike(outs, lses)
        groups = [slice(first, first + _GROUP) for first in range(0, len(outs), _GROUP)]
        wide_outs, wide_lses = zip(*[_run(outs[at], lses[at], torch.float32) for at in groups], strict=True)
        return _run(wide_outs, wide_lses, dtype or outs[0].dtype)
    out, lse = _new_results(outs, lses, dtype)
    _hook.core.merge((outs, lses, out, lse), _tensors.to_capsule, *_tensors.stream_and_threads(out))
    return out, lse


def _save_parts(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


@untraced
def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """With weights w = softmax(lses), out = sum(w * outs) and lse = logsumexp(lses).

    The weights are found anew, because exp(lses - lse) would carry the rounding error of a large lse.
    """
    saved = ctx.saved_tensors
    count = len(saved) // 2
    # These are [parts, ..., S, H, 1], to line up with an out.
    lses = torch.stack(saved[count:]).mT.unsqueeze(-1)
    empty = lses == -math.inf
    weights = lses.masked_fill(empty.all(0), 0).softmax(0)

    wide_grad = grad_out.float()
    outs = [out.masked_fill(empty[part], 0) for part, out in enumerate(saved[:count])]
    grad_weights = torch.stack([(wide_grad * out).sum(-1, keepdim=True) for out in outs])
    grad_lses = weights * (grad_weights - (weights * grad_weights).sum(0) + grad_lse.mT.unsqueeze(-1))
    grad_outs = [(weight * wide_grad).to(grad_out.dtype) for weight in weights]
    return (
        [grad.masked_fill(empty[part], 0) for part, grad in enumerate(grad_outs)],
        list(grad_lses.masked_fill(empty, 0).squeeze(-1).mT.contiguous()),
    )


torch.library.define(
    "foveal::merge", "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag]
)
torch.library.impl("foveal::merge", "CompositeExplicitAutograd", _run)
torch.library.register_fake("foveal::merge", _new_results)
torch.library.register_autograd("foveal::merge", _differentiate, setup_context=_save_parts)
