"""foveal.distributed.attention: its checks, and its place in autograd."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal._attention import _buffers, _ops
from foveal._attention._options import LEARNABLE, PUBLIC, REFUSED, TABLE, Options
from foveal._attention._prepare import prepare
from foveal._runtime import _dispatch, _scalars, _tensors
from foveal._torch._untraced import untraced
from foveal.distributed._agreement import agree, sharing_refusals
from foveal.distributed._digests import digests
from foveal.distributed._index_ranges import in_range
from foveal.distributed._parts import HEADS, ROWS, resized
from foveal.distributed._sharding import Sharding
from foveal.distributed._whole_call import check_whole_call

_NAME = "foveal.distributed.attention"


@torch.compiler.disable
def attention(q: Tensor, k: Tensor, v: Tensor, *, sharding: Sharding, **options: Any) -> Any:
    """This rank's rows of `foveal.attention` over the whole sequence.

    Every rank of the sharding's group must make the same calls in the same order, and so must their backward
    passes.

    Args:
        q, k, v: This rank's rows, as `sharding.shard` gives them: [B, rows, H, D], or [rows, H, D] if packed.
        sharding: How the rows are split, and the strategy.
        **options: Those of `foveal.attention`, except for a paged or fp8 cache, functions, block masks,
            `key_indices`, `return_max` and `out`. They describe the whole sequence and are the same on every
            rank: masks, biases and cu_seqlens are not sharded. The ring refuses ALiBi and a few combinations,
            and drops other positions than one process would.

    Returns:
        This rank's rows of out, or of (out, lse). Its rows of q, k and v get their whole gradients. Biases
        and sinks get this rank's terms, to be summed over the ranks like those of any shared weight.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or value is wrong, the strategy cannot apply an option, another rank refused its
            arguments, or the ranks disagree. On a GPU, index tensors or masks that differ in value among the
            ranks give NaN on every rank instead.
    """
    if not isinstance(sharding, Sharding):
        raise TypeError(
            f"sharding has type {type(sharding).__name__}; it must be a foveal.distributed.Sharding"
        )
    _tensors.check_tensor(q, "q")
    with sharing_refusals(sharding._link, q.device):
        _check_inputs(q, k, v, sharding, options)
        out_dtype = options.pop("out_dtype", None)
        return_lse = _scalars.optional_flag(options.pop("return_lse", None), "return_lse")
        q, k, v, options = prepare(q, k, v, _without_defaults(options), _NAME, rows=sharding.length)
        _tensors.check_result_dtype(out_dtype, "out_dtype", q)
        inputs = q, k, v, *map(options.get, LEARNABLE)
        _dispatch.refuse_transforms(_NAME, *inputs)
        with_backward = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        check_whole_call(q, k, v, sharding.length, with_backward, options)
        sharding._schedule.check(options)
    wide = _buffers.needs_wide_out(q, out_dtype, options)
    facts = {
        **sharding._facts("attention"),
        **{
            name: f"{x.dtype} {resized(x, ROWS, sharding.length)}"
            for name, x in (("q", q), ("k", k), ("v", v))
        },
        **{name: _describe(options[name]) for name in sorted(options) if not TABLE[name].may_differ},
        "out_dtype": out_dtype or q.dtype,
        "return_lse": return_lse,
        "requires_grad": with_backward,
        "sinks.requires_grad, under float16": wide,
    }
    valid = agree(sharding._link, q.device, facts, digests(options, q.device))
    if valid is not None and sharding.strategy == "ring":
        in_bounds = in_range(options, sharding.length, with_backward)
        valid = valid if in_bounds is None else valid & in_bounds
    call = _Call(
        sharding,
        torch.float32 if wide else out_dtype,
        return_lse,
        with_backward,
        k.shape[HEADS],
        facts,
        valid,
    )
    results = _ShardedAttention.apply(call, options, *inputs)
    return _buffers.narrowed(results, q.dtype) if wide else results


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, sharding: Sharding, options: Options) -> None:
    for name, option in PUBLIC.items():
        if option.ring is option.all_to_all is REFUSED and not option.is_default(options.get(name)):
            raise ValueError(f"{name} is given, but no strategy of {_NAME} can apply it")
    for name, x in (("q", q), ("k", k), ("v", v)):
        _buffers.check_input(x, name)
        _tensors.to_capsule(x, name)
        sharding._check_shard(x, name, ROWS)
    if k.dtype in _tensors.FP8:
        raise TypeError(f"k has dtype {k.dtype}, but {_NAME} takes no fp8 cache; convert it to q's dtype")


def _without_defaults(given: Options) -> Options:
    """A rank that spells out a default still agrees with one that does not."""
    return {name: x for name, x in given.items() if name not in PUBLIC or not PUBLIC[name].is_default(x)}


def _describe(option: object) -> object:
    if isinstance(option, Tensor):
        return f"a tensor of shape {list(option.shape)}"
    return tuple(option) if isinstance(option, list) else option


@dataclass(frozen=True)
class _Call:
    sharding: Sharding
    out_dtype: torch.dtype | None
    return_lse: bool
    trains: bool
    key_heads: int
    facts: dict[str, object]
    # Whether the ranks' index values agree and are in range. None if the host has checked that.
    valid: Tensor | None

    def fill_nan_if_invalid(self, *results: Tensor | None) -> None:
        if self.valid is None:
            return
        invalid = ~self.valid
        for result in results:
            if result is not None:
                result.masked_fill_(invalid, torch.nan)


class _ShardedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, options: Options, q: Tensor, k: Tensor, v: Tensor, *learnable: Tensor | None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`learnable` repeats those options for autograd to see."""
        out, lse, saved = call.sharding._schedule.forward(
            q, k, v, call.out_dtype, call.return_lse, call.trains, options
        )
        call.fill_nan_if_invalid(out, lse)
        ctx.call = call
        _ops.save_for_backward(ctx, saved, options)
        return out if lse is None else (out, lse)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """A result that this rank did not use gets zeros, because another rank may have used it."""
        call: _Call = ctx.call
        link = call.sharding._link
        with sharing_refusals(link, grad_out.device):
            if torch.is_grad_enabled():
                raise NotImplementedError(f"{_NAME} has no double backward; leave out create_graph")
            saved, grad_out, options = _ops.restore(ctx, grad_out)
        agree(link, grad_out.device, call.facts | {"the call": "attention's backward"})
        wanted = ctx.needs_input_grad[5:]
        grads = call.sharding._schedule.backward(saved, grad_out, grad_lse, call.key_heads, wanted, options)
        call.fill_nan_if_invalid(*grads)
        return None, None, *grads
