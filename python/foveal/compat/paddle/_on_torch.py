"""PyTorch's side of the seam."""

from typing import Any

import torch
from torch import Tensor

from foveal._attention import _calls, _rng
from foveal._attention._autocast import cast as autocast
from foveal._attention._options import Options
from foveal._runtime._backend import chosen_backend
from foveal._runtime._tensors import check_tensor
from foveal._torch._untraced import untraced
from foveal.compat.paddle._framework import flag_from_environment as flag

__all__ = ["autocast", "check_tensor", "differentiate", "draw_rng_state", "flag", "ops", "run"]

ops = torch


def draw_rng_state(like: Tensor, rng_name: str) -> Tensor:
    if rng_name:
        raise ValueError(
            f"rng_name is {rng_name!r}, but PyTorch has no named generators; give fixed_seed_offset instead"
        )
    return _rng.draw_state(like)


@torch.compiler.disable
def run(native_pass: Any, tensors: tuple[Any, ...], options: Options) -> None:
    _calls.run(native_pass, tensors, _calls.with_determinism(options))


@torch.compiler.disable
def differentiate(passes: Any, *inputs: Any) -> Tensor:
    passes.options = _calls.with_determinism({**passes.options, "backend": chosen_backend(inputs[0])})
    return FovealPaddleAttention.apply(passes, *inputs)


class FovealPaddleAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Any, *inputs: Any) -> Tensor:
        results = passes.forward(inputs, any(ctx.needs_input_grad))
        ctx.passes, ctx.result_count = passes, len(results)
        # Saving the options' tensors makes autograd notice a later write to one.
        ctx.save_for_backward(
            *results, *inputs, *(x for x in passes.options.values() if isinstance(x, Tensor))
        )
        return results[0]

    @staticmethod
    @untraced
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        saved, count = ctx.saved_tensors, ctx.result_count
        return None, *ctx.passes.backward(grad_out, saved[:count], saved[count : count + len(wanted)], wanted)
