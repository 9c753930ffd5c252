"""The two passes without autograd, for adapters, context parallelism and tests.

`options` are any in the option table, private ones included. `out`, `grads` and `workspace` (a uint8 vector)
are optional buffers that the caller owns. So is `residual`, from `_buffers.new_residual`, which the forward
fills and the backward reads. The passes ignore autocast, and dropout needs an `rng_state`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _native
from foveal._attention import _buffers, _calls
from foveal._attention._options import TABLE, Options, normalised
from foveal._attention._prepare import prepare
from foveal._runtime import _hook, _scalars, _tensors
from foveal._runtime._backend import chosen_backend
from foveal._runtime._kernels import Kernel, compile_all


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual: Tensor | None = None,
    workspace: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns out, lse and stats."""
    if out is not None:
        _check_buffer(out, "out", out_dtype, "out_dtype")
    results = _buffers.new_results(q, v, out_dtype, True, _buffers.size_of_stats(options), out)
    _calls.run(
        _hook.core.forward, (q, k, v, *results, residual), _completed(options, q, "forward"), workspace
    )
    return results


def forward_and_residual(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    trains: bool = True,
    *,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns out, lse, stats and, if the call `trains`, any residual."""
    out, _, _ = _buffers.new_results(q, v, out_dtype, with_lse=False, stats_size=0)
    residual = _buffers.new_residual(out) if trains else None
    return *forward(q, k, v, out=out, residual=residual, **options), residual


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    *,
    stats: Tensor | None = None,
    lse: Tensor | None = None,
    residual: Tensor | None = None,
    grad_lse: Tensor | None = None,
    grad_dtype: torch.dtype | None = None,
    grads: Sequence[Tensor] | None = None,
    grad_bias: Sequence[Tensor | None] | None = None,
    grad_sinks: Tensor | None = None,
    grad_captured: Sequence[Tensor | None] = (),
    workspace: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v. Give exactly one of `stats` and `lse`.

    `grad_bias` (a pair, with None where none is wanted) and `grad_sinks` (float32) are buffers to fill. So is
    `grad_captured`, for the tensors of `score_mod` in the order in which it first reads them.
    """
    for name, value in (("q", q), ("k", k), ("v", v)):
        _buffers.check_input(value, name)
    if grads is None:
        _tensors.check_result_dtype(grad_dtype, "grad_dtype", q)
        grads = _buffers.new_gradients(q, k, v, options, grad_dtype)
    if len(grads) != 3:
        raise ValueError(f"grads has {len(grads)} entries; it must hold one buffer each for q, k and v")
    for index, buffer in enumerate(grads):
        _check_buffer(buffer, f"grads[{index}]", grad_dtype, "grad_dtype")
    if grad_bias is None:
        grad_bias = None, None
    if not isinstance(grad_bias, (tuple, list)):
        raise TypeError(
            f"grad_bias has type {type(grad_bias).__name__}; it must be a pair of buffers or Nones"
        )
    if len(grad_bias) != 2:
        raise ValueError(f"grad_bias has {len(grad_bias)} entries; it must be a pair of buffers or Nones")
    others = {"grad_bias[0]": grad_bias[0], "grad_bias[1]": grad_bias[1], "grad_sinks": grad_sinks}
    others |= {f"grad_captured[{index}]": buffer for index, buffer in enumerate(grad_captured)}
    for name, other in others.items():
        if other is not None:
            _check_buffer(other, name)
    tensors = (q, k, v, out, lse, stats, grad_out, grad_lse, *grads, *others.values(), residual)
    _calls.run(_hook.core.backward, tensors, _completed(options, q, "backward"), workspace)
    return grads[0], grads[1], grads[2]


@torch.enable_grad()
def compile_kernels(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    backward: bool = False,
    capability: int = 90,
    grad_dtype: torch.dtype | None = None,
    **options: Any,
) -> list[Kernel]:
    """Compiles the kernels of the forward pass, or else the backward, for a GPU of that compute capability.

    Needs no GPU. It treats the arguments as `foveal.attention` does, but the kernels depend only on the
    tensors' shapes, strides and dtypes, and on whether a bias or the sinks require grad.
    """
    _buffers.check_input(q, "q")
    out_dtype = options.pop("out_dtype", None)
    return_lse = _scalars.optional_flag(options.pop("return_lse", None), "return_lse")
    q, k, v, options = prepare(q, k, v, options, "compile_kernels", TABLE, runs=False)
    tensors = _buffers.tensors_for_planning(q, k, v, out_dtype, return_lse, backward, options, grad_dtype)
    list_sources = _native.backward_sources if backward else _native.forward_sources
    sources = list_sources(tensors[-1], _calls.with_switches(options, q), _tensors.to_capsule, capability)
    return compile_all(sources, capability)


def _completed(options: Options, q: Tensor, caller: str) -> Options:
    return _calls.with_determinism(normalised({"backend": chosen_backend(q), **options}, q, caller, TABLE))


def _check_buffer(buffer: Tensor, name: str, dtype: torch.dtype | None = None, dtype_name: str = "") -> None:
    _tensors.check_tensor(buffer, name)
    if buffer.is_neg():
        raise ValueError(f"{name} is a negated view; a buffer that is written must be a plain tensor")
    if dtype not in (None, buffer.dtype):
        raise TypeError(f"{name} has dtype {buffer.dtype}; it must match {dtype_name} ({dtype})")
