"""Paddle's side of the seam."""

import functools
import weakref
from typing import Any

import paddle
from paddle.framework.random import get_random_seed_generator

from foveal.compat.paddle._framework import Tensor, flag_from_environment

ops = paddle


def check_tensor(value: Any, name: str) -> None:
    if not isinstance(value, paddle.Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; it must be a paddle.Tensor")
    if not value.is_dense():
        raise TypeError(f"{name} is sparse or distributed; it must be a dense local tensor")


def autocast(x: Tensor) -> Tensor:
    if x.dtype == paddle.float32 and paddle.amp.is_autocast_enabled():
        return x.astype(paddle.amp.get_autocast_dtype())
    return x


def flag(name: str, default: int) -> int:
    # Only GPU builds have these flags.
    if paddle.is_compiled_with_cuda():
        return int(paddle.get_flags(name)[name])
    return flag_from_environment(name, default)


def draw_rng_state(like: Tensor, rng_name: str) -> Tensor:
    if not rng_name:
        # An ordinary random operation follows `paddle.seed`, recomputation and the RNG state trackers.
        return paddle.randint(0, 2**31 - 1, [2], "int64").to(like.place)
    try:
        generator = get_random_seed_generator(rng_name)
    except RuntimeError:
        raise ValueError(
            f"rng_name is {rng_name!r}; it must have been registered by set_random_seed_generator"
        ) from None
    return paddle.to_tensor([generator.random() >> 1, 0], "int64", like.place)


def run(native_pass: Any, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> None:
    place, stream = tensors[0].place, 0
    if place.is_gpu_place():
        stream = paddle.device.current_stream(f"gpu:{place.gpu_device_id()}").stream_base.raw_stream
    native_pass(tensors, options, _to_capsule, _new_workspace, stream, 0)


def differentiate(passes: Any, *inputs: Tensor) -> Tensor:
    if passes.is_packed and not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
        raise RuntimeError("FLAGS_use_stride_kernel is off; the gradient of qkv is written through views")
    context: weakref.WeakSet[Any] = weakref.WeakSet()
    out = FovealAttention.apply(passes, context, *inputs)
    if not out.stop_gradient:
        out.register_hook(functools.partial(_require_context, context))
    return out


def _require_context(context: weakref.WeakSet[Any], grad_out: Tensor) -> None:
    """`backward()` frees a PyLayer's context even with retain_graph, and Paddle would crash without it."""
    if not context:
        raise RuntimeError(
            "backward() has already passed through this attention call, and Paddle does not retain a "
            "PyLayer; add the losses and call it once, or use paddle.grad for all passes but the last"
        )


def _to_capsule(value: Any, name: str) -> object:
    check_tensor(value, name)
    return paddle.to_dlpack(value)


def _new_workspace(q: Tensor, size: int) -> Tensor:
    return q.new_empty([size], dtype=paddle.uint8)


def _versions(passes: Any, tensors: Any) -> list[int]:
    return [x.inplace_version for x in (*tensors, *passes.options.values()) if isinstance(x, paddle.Tensor)]


class FovealAttention(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, passes: Any, context: weakref.WeakSet[Any], *inputs: Tensor) -> Tensor:
        context.add(ctx)
        ctx.passes, ctx.wanted = passes, [not x.stop_gradient for x in inputs]
        out, *others = passes.forward(inputs, any(ctx.wanted))
        ctx.versions = _versions(passes, (*inputs, out, *others))
        # Saving `out` itself would make a cycle that only a backward frees.
        ctx.save_for_backward(*inputs, out.detach(), *others)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensor()
        # Unlike Paddle's own operators, a PyLayer does not check this.
        if any(now > then for now, then in zip(_versions(ctx.passes, saved), ctx.versions, strict=True)):
            raise RuntimeError(
                "an input or the output of attention was modified in place before the backward"
            )
        count = len(ctx.wanted)
        return ctx.passes.backward(grad_out, saved[count:], saved[:count], ctx.wanted)
