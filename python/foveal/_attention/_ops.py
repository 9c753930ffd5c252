"""The operators foveal::attention and foveal::attention_backward.

They carry the calls that PyTorch must see: under torch.compile, tracing and dispatch modes, and on fake, meta
and subclassed tensors. Their schemas are private.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal._attention import _buffers, _calls
from foveal._attention._options import LEARNABLE, Options
from foveal._attention._schema import ARGUMENT_TYPES, flatten, unflatten
from foveal._runtime import _dispatch, _hook, _tensors
from foveal._torch._untraced import untraced


def attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Returns out and lse."""
    for name, value in (("q", q), ("k", k), ("v", v)):
        _buffers.check_input(value, name)
    _tensors.check_result_dtype(out_dtype, "out_dtype", q)
    floating = [x for x in options.values() if isinstance(x, Tensor) and x.is_floating_point()]
    _dispatch.refuse_transforms("foveal.attention", q, k, v, *floating)
    flat = flatten(options)
    learnable = q, k, v, *flat[: len(LEARNABLE)]
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in learnable)
    out, lse, _, _ = torch.ops.foveal.attention.default(q, k, v, out_dtype, trains, *flat)
    return out, lse


def attention_backward(
    saved: Sequence[Tensor | None],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    options: Options,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the learnable options, with None for an option that is not `wanted`.

    `saved` is q, k, v, out, stats and any residual.
    """
    _dispatch.refuse_tangents("foveal.attention", grad_out, grad_lse)
    return torch.ops.foveal.attention_backward.default(*saved, grad_out, grad_lse, wanted, *flatten(options))


def save_for_backward(ctx: Any, saved: tuple[Tensor | None, ...], options: Options) -> None:
    """`saved` is as for `attention_backward`. Option tensors join it, so autograd notices a later write."""
    options = _calls.with_determinism(options)
    names: tuple[str, ...] = ()
    if not _dispatch.IMMUTABLE.issuperset(map(type, options.values())):
        # Checkpointing pairs saved tensors by position, and may repeat a direct call through the operator.
        tensors = {name: options[name] for name in sorted(options) if isinstance(options[name], Tensor)}
        names, saved = tuple(tensors), (*saved, *tensors.values())
        options = {
            name: tuple(value) if type(value) is list else value
            for name, value in options.items()
            if name not in tensors
        }
    ctx.state = options, names
    ctx.save_for_backward(*saved)


def restore(ctx: Any, grad_out: Tensor | None) -> tuple[Sequence[Any], Tensor, Options]:
    """What `save_for_backward` was given, and zeros in place of a missing grad_out."""
    q, k, v, out, stats, residual, *tensors = ctx.saved_tensors
    if grad_out is None:
        grad_out = out.new_zeros(out.shape[-1]).expand(out.shape)
    options, names = ctx.state
    if names:
        options = options | dict(zip(names, tensors, strict=True))
    return (q, k, v, out, stats, residual), grad_out, options


def _new_results(q: Tensor, v: Tensor, out_dtype: torch.dtype | None, trains: bool) -> tuple[Tensor, ...]:
    """out, lse, stats and the residual. A schema has no optional result, so an empty vector means None."""
    out, lse, stats = _buffers.new_results(q, v, out_dtype, with_lse=True, with_stats=True)
    residual = _buffers.new_residual(out) if trains else None
    return out, lse, stats, out.new_empty(0, dtype=torch.uint8) if residual is None else residual


def _if_kept(residual: Tensor) -> Tensor | None:
    return residual if residual.dim() > 1 else None


@untraced
def _forward(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, trains: bool, *flat: Any
) -> tuple[Tensor, ...]:
    *results, residual = _new_results(q, v, out_dtype, trains)
    _calls.run(_hook.core.forward, (q, k, v, *results, _if_kept(residual)), unflatten(flat))
    return *results, residual


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, trains: bool, *flat: Any
) -> tuple[Tensor, ...]:
    # One meta tensor among real ones also leads here, and must not yield an unwritten result.
    for name, value in {"k": k, "v": v, **unflatten(flat)}.items():
        if isinstance(value, Tensor) and value.device != q.device:
            raise ValueError(f"{name} is on {value.device}; it must be on q's device ({q.device})")
    return _new_results(q, v, out_dtype, trains)


@untraced
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    residual: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    *flat: Any,
) -> tuple[Tensor | None, ...]:
    options = _calls.with_determinism(unflatten(flat))
    grads = *_buffers.new_gradients(q, k, v, options), *_buffers.new_option_gradients(options, wanted)
    _calls.run(
        _hook.core.backward, (q, k, v, out, None, stats, grad_out, grad_lse, *grads, residual), options
    )
    return grads


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    _out, _stats, _residual, _grad_out, _grad_lse, wanted, *flat = others
    return *map(_buffers.new_gradient, (q, k, v)), *_buffers.new_option_gradients(unflatten(flat), wanted)


@untraced
def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _out_dtype, _trains, *flat = inputs
    out, _, stats, residual = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(stats, residual)
    save_for_backward(ctx, (q, k, v, out, stats, _if_kept(residual)), unflatten(flat))


@untraced
def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
    (q, k, v, out, stats, residual), grad_out, options = restore(ctx, grad_out)
    if residual is None and _buffers.has_residual(out):
        # Nothing required grad when the call was traced, so its forward saved no residual.
        with torch.no_grad():
            residual = torch.ops.foveal.attention.default(q, k, v, None, True, *flatten(options))[3]
    wanted = ctx.needs_input_grad[5 : 5 + len(LEARNABLE)]
    grads = attention_backward((q, k, v, out, stats, residual), grad_out, grad_lse, wanted, options)
    return *grads[:3], None, None, *grads[3:], *[None] * (len(ARGUMENT_TYPES) - len(wanted))


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(
        "foveal's attention has no double backward: its gradients cannot be differentiated again"
    )


def _define(
    name: str, arguments: str, results: str, real: Any, fake: Any, derivative: Any, setup_context: Any = None
) -> None:
    options = ", ".join(f"{kind}? {option}" for option, kind in ARGUMENT_TYPES.items())
    schema = f"({arguments}, {options}) -> {results}"
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "CompositeExplicitAutograd", real)
    torch.library.register_fake(name, fake)
    torch.library.register_autograd(name, derivative, setup_context=setup_context)


_define(
    "foveal::attention",
    "Tensor q, Tensor k, Tensor v, ScalarType? out_dtype, bool trains",
    "(Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    _differentiate,
    _setup_context,
)
_define(
    "foveal::attention_backward",
    "Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, Tensor? residual, Tensor grad_out, "
    f"Tensor? grad_lse, bool[{len(LEARNABLE)}] wanted",
    f"(Tensor, Tensor, Tensor{', Tensor' * len(LEARNABLE)})",
    _backward,
    _fake_backward,
    _refuse_second_derivative,
)
