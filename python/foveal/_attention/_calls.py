"""Runs or explains a pass of attention, with PyTorch's allocator, stream, threads and global switches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal import _native
from foveal._attention import _buffers
from foveal._attention._options import Options
from foveal._runtime import _tensors


def new_workspace(q: Tensor, size: int) -> Tensor:
    return q.new_empty(size, dtype=torch.uint8)


def run(
    native_pass: Callable[..., None],
    tensors: tuple[Any, ...],
    options: Options,
    workspace: Tensor | None = None,
) -> None:
    """Runs the core's `forward` or `backward`, whose tensors begin with q."""
    q = tensors[0]
    get_workspace = new_workspace if workspace is None else lambda q, size: workspace
    stream, threads = _tensors.stream_and_threads(q)
    if q.dtype is torch.float32:
        options = _with_tf32(options)
    native_pass(tensors, options, _tensors.to_capsule, get_workspace, stream, threads)


def with_determinism(options: Options) -> Options:
    """Lets PyTorch's switch decide where `deterministic` is None."""
    if options.get("deterministic") is None and torch.are_deterministic_algorithms_enabled():
        return {**options, "deterministic": True}
    return options


def _with_tf32(options: Options) -> Options:
    """Lets PyTorch's switch decide for float32 inputs. The CPU ignores it."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return {**options, "allow_tf32": True}
    return options


def with_switches(options: Options, q: Tensor) -> Options:
    """For planning: adds all that PyTorch's global switches add to a call that runs."""
    return with_determinism(_with_tf32(options) if q.dtype is torch.float32 else options)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out_dtype: torch.dtype | None,
    return_lse: bool,
    options: Options,
    out: Tensor | None = None,
) -> str:
    """The core's account of the forward, and of the backward if there can be one."""
    learns = q.requires_grad or k.requires_grad or v.requires_grad or any(_buffers.learned(options))
    with_backward = learns and out is None
    passes = _buffers.tensors_for_planning(q, k, v, out_dtype, return_lse, with_backward, options, out=out)
    options = with_switches(options, q)
    text = _native.explain_forward(passes[0], options, _tensors.to_capsule)
    if not with_backward:
        return text
    try:
        return f"{text}\n{_native.explain_backward(passes[1], options, _tensors.to_capsule)}"
    except (TypeError, ValueError) as refusal:
        return f"{text}\nbackward: refused: {refusal}\n"
