"""The bases of the operator classes. All run the same kernels, so `op=` never changes which are used."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from foveal import _native
from foveal._attention import _buffers, _rng
from foveal._attention._options import TABLE, normalised
from foveal._runtime import _tensors
from foveal.compat._flags import flag
from foveal.compat.xformers.ops.fmha import _call, attn_bias
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "Context",
    "Gradients",
    "Inputs",
]


class AttentionOpBase:
    NAME: ClassVar[str] = "foveal"
    OPERATOR: ClassVar[Callable[..., Any]]
    OPERATOR_CATEGORY = "memory_efficient_attention"
    SUPPORTED_DEVICES: ClassVar[Collection[str]] = frozenset({"cpu", "cuda"})
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)
    SUPPORTED_DTYPES: ClassVar[Collection[torch.dtype]] = frozenset(
        {torch.float16, torch.bfloat16, torch.float32}
    )
    SUPPORTED_MIN_K = 1
    SUPPORTED_MAX_K = _native.max_head_size
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[Collection[type]] = (type(None), Tensor, *attn_bias._CLASSES)
    SUPPORTS_DROPOUT = True
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_BMGHK = True
    # The backward follows torch.use_deterministic_algorithms.
    IS_DETERMINISTIC = True
    VARLEN_LSE_PACKED = True

    _is_backward = False

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Empty if `apply` takes these inputs. It plans the call, but compiles and runs no kernel of it."""
        try:
            _call.check_shapes(d)
            if reasons := cls._limits(d):
                return reasons
            call = _call.Call(d)
            options = normalised(call.options, call.q, "not_supported_reasons", TABLE)
            if _rng.lacks_state(options):
                options["rng_state"] = _rng.placeholder_state(call.q)
            passes = _buffers.tensors_for_planning(
                call.q, call.k, call.v, None, True, cls._is_backward, options
            )
            plan = _native.explain_backward if cls._is_backward else _native.explain_forward
            plan(passes[-1], options, _tensors.to_capsule)
        except (TypeError, ValueError) as refusal:
            return [str(refusal)]
        return []

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        least, most = cls.SUPPORTED_MIN_K, cls.SUPPORTED_MAX_K
        return [
            f"{name} has head size {size}; it must be from {least} to {most}"
            for name, size in (("query", K), ("value", Kv))
            if not least <= size <= most
        ]

    @classmethod
    def _limits(cls, d: Inputs) -> list[str]:
        """The reasons that need no planning."""
        q, v = d.query, d.value
        reasons = cls.shape_not_supported_reasons(q.shape[1], v.shape[1], q.shape[-1], v.shape[-1])
        if q.dtype not in cls.SUPPORTED_DTYPES:
            reasons.append(f"query has dtype {q.dtype}; it must be float16, bfloat16 or float32")
        kind = Tensor if isinstance(d.attn_bias, Tensor) else type(d.attn_bias)
        if kind not in cls.SUPPORTED_ATTN_BIAS_TYPES:
            reasons.append(
                f"attn_bias has type {kind.__module__}.{kind.__name__}, which is not among the "
                f"SUPPORTED_ATTN_BIAS_TYPES; the classes must come from {attn_bias.__name__}"
            )
        if not cls.SUPPORTS_DROPOUT and d.p != 0:
            reasons.append(f"p is {d.p}; it must be 0")
        if not cls.SUPPORTS_PARTIAL and d.is_partial:
            reasons.append("it returns no LSE for partial attention")
        return reasons

    @classmethod
    def _require(cls, d: Inputs, error: type[Exception] = ValueError) -> None:
        _call.check_shapes(d)
        if reasons := cls._limits(d):
            raise error(f"{cls.NAME} does not support these inputs: {'; '.join(reasons)}")


class AttentionFwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 3e-4,
        torch.float16: 4e-3,
        torch.bfloat16: 2e-2,
    }
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 2e-5,
        torch.float16: 4e-4,
        torch.bfloat16: 5e-3,
    }

    _has_backward = True

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        """The forward outside autograd. There is a context if `needs_gradient` or `inp.is_partial`."""
        cls._require(inp)
        needs_gradient, is_partial = (
            flag(needs_gradient, "needs_gradient"),
            flag(inp.is_partial, "is_partial"),
        )
        if needs_gradient:
            cls._require_backward()
        with torch.no_grad():
            call = _call.Call(inp)
            if needs_gradient or is_partial:
                return call.forward(cls.VARLEN_LSE_PACKED)
            return call.attend(False)[0], None

    @classmethod
    def _require_backward(cls) -> None:
        if not cls._has_backward:
            raise NotImplementedError(f"{cls.NAME} has no backward; leave out op=, or detach the inputs")


class AttentionBwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 9e-4,
        torch.float16: 0.2,
        torch.bfloat16: 0.9,
    }
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = {
        torch.float32: 1e-4,
        torch.float16: 2e-2,
        torch.bfloat16: 0.1,
    }
    SUPPORTED_ATTN_BIAS_TYPES = tuple(
        kind
        for kind in AttentionOpBase.SUPPORTED_ATTN_BIAS_TYPES
        if not issubclass(kind, attn_bias._PagedBlocks)
    )
    SUPPORTS_ATTN_BIAS_GRAD = True

    _is_backward = True

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        """`db` is set if the tensor bias requires grad."""
        cls._require(inp)
        with torch.no_grad():
            return _call.Call(inp, explicit_backward=True).backward(ctx, grad)

    @classmethod
    def _limits(cls, d: Inputs) -> list[str]:
        if isinstance(d.attn_bias, attn_bias._PagedBlocks):
            return ["a paged cache has no backward"]
        reasons = super()._limits(d)
        if isinstance(d.attn_bias, attn_bias.BlockDiagonalGappyKeysMask):
            neighbours = itertools.pairwise(d.attn_bias.k_seqinfo.intervals())
            if any(start < end for (_, end), (start, _) in neighbours):
                reasons.append("for a backward, key sequences must be in order and must not overlap")
        return reasons


AttentionOp: TypeAlias = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
