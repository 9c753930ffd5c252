"""foveal.scaled_masked_softmax, and the operators that carry it where PyTorch must see the call."""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from foveal import _native, _torch
from foveal._runtime import _dispatch, _hook, _scalars, _tensors
from foveal._runtime._kernels import Kernel, compile_all
from foveal._torch._untraced import untraced

# Megatron's kernels hide only where the mask's byte is 1, and by a logit of -10000. A row gives zeros if its
# largest logit is exactly that ("megatron") or is below -9999.9 ("megatron_generic").
Hiding: TypeAlias = Literal["exact", "megatron", "megatron_generic"]


def scaled_masked_softmax(
    x: Tensor, hidden: Tensor | None = None, scale: float = 1.0, *, causal: bool = False
) -> Tensor:
    """softmax(scale * x) over the visible entries of the last axis, computed in float32.

    Args:
        x: [..., Sq, Sk] or [Sk]; float16, bfloat16 or float32, with any strides.
        hidden: bool or uint8, broadcastable to x. True, or any byte but 0, hides an entry. This is the
            opposite of `foveal.attention`'s `mask`.
        scale: Multiplies x.
        causal: Also hides key j from query i when j > i + Sk - Sq.

    Returns:
        A new contiguous tensor with x's shape and dtype, under autocast too. Hidden entries are exactly 0 and
        pass no gradient, so a row that is wholly hidden is all zeros.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or value is wrong.
    """
    return forward(x, hidden, scale, causal, "exact")


def forward(x: Tensor, hidden: Tensor | None, scale: float, causal: bool, hiding: Hiding) -> Tensor:
    scale, causal = _scalars.real(scale, "scale"), _scalars.flag(causal, "causal")
    if _dispatch.can_skip(x, x if hidden is None else hidden, x):
        if x.requires_grad and torch.is_grad_enabled():
            return _apply(x, (hidden, scale, causal, hiding))
        return _run(x, hidden, scale, causal, hiding)
    _tensors.check_tensor(x, "x")
    if hidden is not None:
        _tensors.check_tensor(hidden, "hidden")
    _dispatch.refuse_transforms("foveal.scaled_masked_softmax", x)
    return torch.ops.foveal.softmax.default(x, hidden, scale, causal, hiding)


def backward(out: Tensor, grad_out: Tensor, scale: float, causal: bool) -> Tensor:
    """The gradient of x. It needs no mask; `causal` only saves reading the hidden keys."""
    if _dispatch.backward_can_skip(grad_out, (out,)):
        return _run(out, grad_out, scale, causal)
    _dispatch.refuse_transforms("foveal.scaled_masked_softmax", grad_out)
    return torch.ops.foveal.softmax_backward.default(out, grad_out, scale, causal)


def compile_kernels(
    tensor: Tensor,
    partner: Tensor | None,
    *,
    causal: bool = False,
    hiding: Hiding | None,
    capability: int = 90,
) -> list[Kernel]:
    """Compiles what `_run` would launch. Needs no GPU."""
    call = (tensor, partner, _new_result(tensor), 1.0, causal, hiding)
    return compile_all(_native.softmax_sources(call, _tensors.to_capsule, capability), capability)


def _new_result(tensor: Tensor) -> Tensor:
    try:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    except RuntimeError:
        _tensors.check_tensor(tensor, "x")
        raise


@untraced
def _run(
    tensor: Tensor, partner: Tensor | None, scale: float, causal: bool, hiding: str | None = None
) -> Tensor:
    """The forward of (x, hidden), or with no `hiding` the backward of (out, grad_out)."""
    result = _new_result(tensor)
    call = (tensor, partner, result, scale, causal, hiding)
    _hook.core.softmax(call, _tensors.to_capsule, *_tensors.stream_and_threads(result))
    return result


class FovealSoftmax(torch.autograd.Function):
    """For eager calls on plain tensors, which skip the dispatcher."""

    @staticmethod
    @untraced
    def forward(ctx: Any, x: Tensor, options: tuple[Tensor | None, float, bool, Hiding]) -> Tensor:
        out = _run(x, *options)
        ctx.options = options[1:3]
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @untraced
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return backward(ctx.saved_tensors[0], grad_out, *ctx.options), None


_apply = _torch.direct_apply(FovealSoftmax)


def _fake(tensor: Tensor, partner: Tensor | None, *options: Any) -> Tensor:
    # One meta tensor among real ones also leads here, and must not yield an unwritten result.
    if partner is not None and partner.device != tensor.device:
        raise ValueError(f"hidden is on {partner.device}; it must be on x's device ({tensor.device})")
    return _new_result(tensor)


def _save_out(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:4]
    ctx.save_for_backward(output)


@untraced
def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return backward(ctx.saved_tensors[0], grad_out, *ctx.options), None, None, None, None


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:4]
    ctx.save_for_backward(*inputs[:2])


@untraced
def _differentiate_backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
    """Second derivatives. The backward is linear and symmetric in grad_out, so that half is itself again."""
    (out, grad_out), (scale, causal) = ctx.saved_tensors, ctx.options
    y, g, s = out.float(), grad_out.where(out != 0, 0).float(), seed.where(out != 0, 0).float()
    by_out = scale * (s * (g - (g * y).sum(-1, keepdim=True)) - g * (s * y).sum(-1, keepdim=True))
    return by_out.to(out.dtype), backward(out, seed, scale, causal), None, None


def _define(name: str, arguments: str, derivative: Any, setup_context: Any) -> None:
    torch.library.define(name, f"({arguments}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "CompositeExplicitAutograd", _run)
    torch.library.register_fake(name, _fake)
    torch.library.register_autograd(name, derivative, setup_context=setup_context)


_define(
    "foveal::softmax",
    "Tensor x, Tensor? hidden, float scale, bool causal, str hiding",
    _differentiate,
    _save_out,
)
_define(
    "foveal::softmax_backward",
    "Tensor out, Tensor grad_out, float scale, bool causal",
    _differentiate_backward,
    _save_inputs,
)
