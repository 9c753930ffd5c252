"""foveal.quantise, and the operator that carries it where PyTorch must see the call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from foveal import _native
from foveal._attention import _autocast, _calls
from foveal._attention._api import attention
from foveal._runtime import _dispatch, _hook, _scalars, _tensors
from foveal._runtime._kernels import Kernel, compile_all
from foveal._torch._untraced import untraced

_LAYOUT = ("cu_seqlens_q", "cu_seqlens_k", "starts_k", "seqlens_q", "seqlens_k")
# These depend on the scores themselves, and not only on their differences within a row.
_SEE_THE_SHIFT = ("softcap", "sinks", "score_mod")


@dataclass(frozen=True)
class Quantised:
    """What `foveal.quantise` returns: q, k and v in float8_e4m3fn, and all that attention needs with them."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    # What each query's dot products lost with the keys' mean, shaped like an lse. None if they kept it.
    shift: Tensor | None
    # The options of `quantise` that place the sequences.
    layout: dict[str, Tensor]
    # That of the tensors before they were quantised.
    dtype: torch.dtype

    def attend(self, **options: Any) -> Any:
        """`foveal.attention` on these tensors, with any of its other options.

        The output has the dtype of the original q by default, and the lse and largest scores are those of
        the original keys.

        Raises:
            ValueError: An option places the sequences, or the keys were centred and `softcap`, `sinks` or
                `score_mod` is given.
        """
        for name in (*_LAYOUT, "page_table"):
            if options.pop(name, None) is not None:
                raise ValueError(
                    f"{name} is given, but quantise has already counted the padding as tokens; give it "
                    "the sequences' lengths instead"
                )
        for name in _SEE_THE_SHIFT:
            if self.shift is not None and options.get(name) is not None:
                raise ValueError(
                    f"{name} is given, but the keys have lost their mean, which would change its effect; "
                    "call quantise with centre=False"
                )
        if options.get("out") is None and options.get("out_dtype") is None:
            options["out_dtype"] = self.dtype
        scales: dict[str, Any] = {"q_scale": self.q_scale, "k_scale": self.k_scale, "v_scale": self.v_scale}
        options |= self.layout
        results = attention(self.q, self.k, self.v, **scales, **options)
        if self.shift is None or isinstance(results, Tensor):
            return results
        scale = self.q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
        return results[0], *(by_row + scale * self.shift for by_row in results[1:])


def quantise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    centre: bool = True,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    starts_k: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    seqlens_k: Tensor | None = None,
) -> Quantised:
    """Rounds q, k and v to float8_e4m3fn, for attention that multiplies in fp8.

    Each query gets a scale of its own. The keys and the values get one for each sequence and head. The keys
    are rounded so that their errors largely cancel in their dot products with these queries.
    Keys that a later mask hides count too, so give the lengths of padded sequences, or zero their padding.

    Args:
        q, k, v: As for `foveal.attention`, all float16 or all bfloat16, and not paged.
        centre: Removes the mean of each sequence's keys, which a softmax ignores.
        cu_seqlens_q, cu_seqlens_k, starts_k, seqlens_q, seqlens_k: As for `foveal.attention`. Sequences must
            not share rows.

    Returns:
        The tensors and their scales. Its method `attend(**options)` runs the attention.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or index is wrong, or an input requires grad.
    """
    centre = _scalars.optional_flag(centre, "centre")
    indices = (cu_seqlens_q, cu_seqlens_k, starts_k, seqlens_q, seqlens_k)
    layout = {name: x for name, x in zip(_LAYOUT, indices, strict=True) if x is not None}
    for name, tensor in ({"q": q, "k": k, "v": v} | layout).items():
        _tensors.check_tensor(tensor, name)
        if torch.is_grad_enabled() and tensor.requires_grad:
            raise ValueError(
                f"{name} requires grad, but products in fp8 have no backward; use torch.no_grad()"
            )
    q, k, v = _autocast.inputs(q, k, v)
    if _dispatch.can_skip(q, k, v, indices):
        results = _run(q, k, v, centre, *indices)
    else:
        _dispatch.refuse_transforms("foveal.quantise", q, k, v)
        results = torch.ops.foveal.quantise.default(q, k, v, centre, *indices)
    q8, k8, v8, q_scale, k_scale, v_scale, shift = results
    return Quantised(q8, k8, v8, q_scale, k_scale, v_scale, shift if centre else None, layout, q.dtype)


def compile_kernels(q: Tensor, k: Tensor, v: Tensor, capability: int = 90) -> list[Kernel]:
    """Compiles the kernels of `quantise(q, k, v)`. Needs no GPU, and reads no values."""
    call = q, k, v, *_new_results(q, k, v, True), {}, _calls.new_workspace
    return compile_all(_native.quantise_sources(call, _tensors.to_capsule, capability), capability)


def _new_results(
    q: Tensor, k: Tensor, v: Tensor, centre: bool, *indices: Tensor | None
) -> tuple[Tensor, ...]:
    # The core writes no padding. It refuses wrong shapes, so these need only not fail.
    new = q.new_zeros if any(x is not None for x in indices) else q.new_empty
    starts = indices[0] if indices else None
    batch = q.shape[:1] if starts is None else [max(starts.numel() - 1, 0)]
    by_head, by_row = (*batch, *k.shape[-2:-1]), (*q.shape[:-3], *q.shape[-2:-1], *q.shape[-3:-2])
    numbers = (*q.shape[:-1], 1), by_head, by_head, by_row if centre else (0,)
    narrow = (new(x.shape, dtype=torch.float8_e4m3fn) for x in (q, k, v))
    return *narrow, *(new(shape, dtype=torch.float32) for shape in numbers)


@untraced
def _run(q: Tensor, k: Tensor, v: Tensor, centre: bool, *indices: Tensor | None) -> tuple[Tensor, ...]:
    results = _new_results(q, k, v, centre, *indices)
    layout = dict(zip(_LAYOUT, indices, strict=True))
    call = q, k, v, *results[:-1], results[-1] if centre else None, layout, _calls.new_workspace
    _hook.core.quantise(call, _tensors.to_capsule, *_tensors.stream_and_threads(q))
    return results


torch.library.define(
    "foveal::quantise",
    f"(Tensor q, Tensor k, Tensor v, bool centre, {', '.join(f'Tensor? {name}' for name in _LAYOUT)}) "
    f"-> ({', '.join(['Tensor'] * 7)})",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("foveal::quantise", "CompositeExplicitAutograd", _run)
torch.library.register_fake("foveal::quantise", _new_results)
