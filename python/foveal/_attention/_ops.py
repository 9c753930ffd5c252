"""The operators foveal::attention and foveal::attention_backward.

They carry the calls that PyTorch must see: under torch.compile, tracing, torch.func and dispatch modes, and
on fake, meta and subclassed tensors. The first is public, and the second private.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveal import _torch
from foveal._attention import _buffers, _calls, _flops, _schema, _vmap, _wrappers
from foveal._attention._options import LEARNABLE, Options, spoken
from foveal._attention._schema import by_name, flatten, unflatten
from foveal._runtime import _dispatch, _hook, _tensors
from foveal._torch import _autograd
from foveal._torch._untraced import untraced

_LIBRARY = torch.library.Library("foveal", "FRAGMENT")


def attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype | None, return_lse: bool, options: Options
) -> tuple[Tensor, ...]:
    """Returns out, and then whichever of lse and the largest scores are asked for."""
    for name, value in (("q", q), ("k", k), ("v", v)):
        _buffers.check_input(value, name)
    _tensors.check_result_dtype(out_dtype, "out_dtype", q)
    _wrappers.refuse_dtensors({"v": v, **options})
    tensors, keywords = flatten(options)
    if _torch.transforms_active():
        q = _mapped_like(q, [x for listed in tensors if type(listed) is list for x in listed])
    if _torch.is_exporting():
        keywords["uses"] = _schema.names_in_use(tensors, keywords)
    learnable = q, k, v, *[options[name] for name in LEARNABLE if name in options]
    trains = any(_dispatch.may_get_gradient(x) for x in learnable)
    operator = torch.ops.foveal.attention.default
    out, lse, stats, _ = operator(q, k, v, *tensors, out_dtype=out_dtype, trains=trains, **keywords)
    results = (out, lse) if return_lse else (out,)
    # A copy, since the backward reads the stats.
    return (*results, stats[..., 2].detach().clone()) if options.get("return_max") else results


def _mapped_like(q: Tensor, others: Sequence[Tensor]) -> Tensor:
    """The dispatcher does not look into an optional list, so q must show that vmap maps its tensors."""
    if not others:
        return q
    mapped = torch.stack([x.new_ones((), dtype=torch.bool, device=q.device) for x in others]).all()
    # Not a product, which fp8 lacks.
    return torch.where(mapped, q, q)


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
    tensors, keywords = flatten(options)
    operator = torch.ops.foveal.attention_backward.default
    return operator(*saved, grad_out, grad_lse, wanted, *tensors, **keywords)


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


def _new_results(q: Tensor, v: Tensor, keywords: Options) -> tuple[Tensor, ...]:
    """out, lse, stats and the residual. A schema has no optional result, so an empty vector means None."""
    _schema.check_known(keywords.get("uses") or "")
    out, lse, stats = _buffers.new_results(
        q, v, keywords.get("out_dtype"), True, _buffers.size_of_stats(keywords)
    )
    residual = _buffers.new_residual(out) if keywords.get("trains") else None
    return out, lse, stats, out.new_empty(0, dtype=torch.uint8) if residual is None else residual


def _if_kept(residual: Tensor) -> Tensor | None:
    return residual if residual.dim() > 1 else None


@untraced
def _forward(q: Tensor, k: Tensor, v: Tensor, *tensors: Any, **keywords: Any) -> tuple[Tensor, ...]:
    _flops.register()
    *results, residual = _new_results(q, v, keywords)
    _calls.run(_hook.core.forward, (q, k, v, *results, _if_kept(residual)), unflatten(tensors, keywords))
    return *results, residual


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *tensors: Any, **keywords: Any) -> tuple[Tensor, ...]:
    _flops.register()
    # One meta tensor among real ones also leads here, and must not yield an unwritten result.
    for name, value in {"k": k, "v": v, **unflatten(tensors, keywords)}.items():
        if isinstance(value, Tensor) and value.device != q.device:
            raise ValueError(f"{spoken(name)} is on {value.device}; it must be on q's device ({q.device})")
    return _new_results(q, v, keywords)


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
    *tensors: Any,
    **keywords: Any,
) -> tuple[Tensor | None, ...]:
    _flops.register()
    options = _calls.with_determinism(unflatten(tensors, keywords))
    grads = *_buffers.new_gradients(q, k, v, options), *_buffers.new_option_gradients(options, wanted)
    _calls.run(
        _hook.core.backward, (q, k, v, out, None, stats, grad_out, grad_lse, *grads, residual), options
    )
    return grads


def _fake_backward(
    q: Tensor, k: Tensor, v: Tensor, *others: Any, **keywords: Any
) -> tuple[Tensor | None, ...]:
    _flops.register()
    _out, _stats, _residual, _grad_out, _grad_lse, wanted, *tensors = others
    option_grads = _buffers.new_option_gradients(unflatten(tensors, keywords), wanted)
    return *map(_buffers.new_gradient, (q, k, v)), *option_grads


def _refuse_tangents(arguments: Sequence[Any]) -> None:
    _dispatch.refuse_tangents("foveal.attention", *[x for x in arguments if isinstance(x, Tensor)])


def _setup_context(
    ctx: Any, arguments: Sequence[Any], keywords: Options, results: tuple[Tensor, ...]
) -> None:
    q, k, v, *tensors = arguments
    # Under vmap, this is the first place that sees whether a tensor requires grad.
    ctx.needed = dict(zip(by_name(tensors), ctx.needs_input_grad[3:-1], strict=True))
    for name, needed in ctx.needed.items():
        if needed and name not in LEARNABLE:
            raise ValueError(f"{name} requires grad, but gets none; detach it")
    out, _, stats, residual = results
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(stats, residual)
    save_for_backward(ctx, (q, k, v, out, stats, _if_kept(residual)), unflatten(tensors, keywords))


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Any, ...]:
    (q, k, v, out, stats, residual), grad_out, options = restore(ctx, grad_out)
    if residual is None and _buffers.has_residual(out):
        # Nothing required grad when the call was traced, so its forward saved no residual.
        tensors, keywords = flatten(options)
        with torch.no_grad():
            residual = torch.ops.foveal.attention.default(q, k, v, *tensors, trains=True, **keywords)[3]
    wanted = [ctx.needed.get(name, False) for name in LEARNABLE]
    grads = attention_backward((q, k, v, out, stats, residual), grad_out, grad_lse, wanted, options)
    option_grads = dict(zip(LEARNABLE, grads[3:], strict=True))
    return *grads[:3], *map(option_grads.get, ctx.needed)


def _refuse_second_derivative(ctx: Any, *grads: Tensor | None) -> NoReturn:
    raise NotImplementedError(
        "foveal's attention has no double backward: its gradients cannot be differentiated again"
    )


def _define(
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    mapped: Callable[..., Any],
    derivative: Callable[..., Any],
    setup_context: Callable[..., None] = lambda *_: None,
) -> None:
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.foveal, name).default
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    autograd = _autograd.kernel(operator, _refuse_tangents, setup_context, derivative)
    _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(mapped, fake), lib=_LIBRARY)


_INPUTS = "Tensor q, Tensor k, Tensor v"
_KEYWORDS = "ScalarType? out_dtype=None", "bool trains=False", "str? uses=None"
_SAVED = "Tensor out, Tensor stats, Tensor? residual"
_GRADIENTS = f"Tensor grad_out, Tensor? grad_lse, bool[{len(LEARNABLE)}] wanted"

_define(
    "attention",
    f"({_schema.declaration(_INPUTS, _KEYWORDS)}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    _vmap.forward,
    _differentiate,
    _setup_context,
)
_define(
    "attention_backward",
    f"({_schema.declaration(f'{_INPUTS}, {_SAVED}, {_GRADIENTS}')}) -> "
    f"(Tensor, Tensor, Tensor{', Tensor' * len(LEARNABLE)})",
    _backward,
    _fake_backward,
    _vmap.backward,
    _refuse_second_derivative,
)
