"""The function that transformers calls in each attention layer."""

import warnings
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._features import unexpanded
from foveal.compat.transformers import _documents, _models, _viewers
from foveal.compat.transformers._mask_options import OWN_DENSE, Marks, mask_options
from foveal.masks._arguments import require


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and returns [B, S, H, D]. `others` is whatever else the model's caller passed."""
    for name in _models.attention_keywords(type(module)):
        if others.get(name) is not None:
            use = "selects keys" if name in _models.KEY_SELECTIONS else "changes its attention"
            raise ValueError(
                f"{type(module).__name__} {use} by {name}, which foveal does not apply; "
                'use attn_implementation="eager"'
            )
    if output_attentions:
        warnings.warn('foveal keeps no attention weights; use attn_implementation="eager"', stacklevel=2)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    mask = attention_mask
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout_p": dropout}
    # A model's False is only its default, and must not overrule torch.use_deterministic_algorithms.
    options["deterministic"] = deterministic or None
    biases = [] if position_bias is None else [position_bias]
    is_plain = mask is None or (_viewers.is_table(mask) and mask.shape[2] == 0)
    if mask is None:
        options["window"] = _window(sliding_window) if _models.keeps_to_window(module) else None
        # make_mask never leaves a causal mask out, so a layer that does not say is two-way.
        options["causal"] = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    elif is_plain:
        options["causal"] = _viewers.is_causal_table(mask) or bool(is_causal)
    elif mask.is_floating_point():
        biases.append(mask)
    elif mask.dtype in (torch.bool, OWN_DENSE):
        options["mask"] = mask.bool()
    elif not _viewers.is_table(mask):
        raise TypeError(f"attention_mask has dtype {mask.dtype}; it must be bool or floating-point")
    if biases:
        options["bias"] = [_as_bias(bias, q) for bias in biases]

    causal = options.get("causal", False) or (mask is not None and _viewers.is_causal_table(mask))
    marks = _marks(module, mask, causal, q, k, position_ids, cu_seq_lens_q)
    if marks.boundaries is not None and is_plain and not biases:
        options.update(max_seqlen_q=_hint(max_length_q), max_seqlen_k=_hint(max_length_k))
        starts_k = marks.boundaries if cu_seq_lens_k is None else cu_seq_lens_k
        return _as_sequences(q, k, v, marks.boundaries, starts_k, options), None
    if marks.boundaries is not None:
        _check_same_documents(marks.boundaries, cu_seq_lens_k, causal or q.shape[1] == k.shape[1])
    options.update(mask_options(mask, marks, q.shape[0], q.shape[1], k.shape[1], q.device))
    return foveal.attention(q, k, v, **options), None


def _marks(
    module: torch.nn.Module,
    mask: Tensor | None,
    causal: bool,
    q: Tensor,
    k: Tensor,
    positions: Tensor | None,
    boundaries: Tensor | None,
) -> Marks:
    """Every layer of a model may get the text's positions and boundaries. They are not meant for all."""
    if positions is None and boundaries is None:
        return Marks()
    config = getattr(module, "config", None)
    if config is not None and not _models.reads_text(config):
        return Marks()
    crosses = not causal and _models.may_cross(module, config)
    if boundaries is not None:
        # A source text was cut at the same boundaries. Other states, such as an image's, are for all to see.
        return Marks(boundaries=boundaries if _models.has_source(config) or not crosses else None)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if crosses or queries > keys or positions is None or not _documents.can_pack(positions, batch, queries):
        return Marks()
    if mask is None or _viewers.is_table(mask):
        return Marks(positions if causal or queries == keys else None)
    # Where make_mask has a form of its own, any other mask is a user's, whose positions mean something else.
    is_users = mask.dtype != OWN_DENSE and (config is None or _models.mask_form(type(config)) == "any")
    return Marks(None if is_users else positions)


def _as_sequences(
    q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor, starts_k: Tensor, options: dict[str, Any]
) -> Tensor:
    starts_q, starts_k = starts_q.to(q.device), starts_k.to(q.device)
    for name, starts, x in (("cu_seq_lens_q", starts_q, q), ("cu_seq_lens_k", starts_k, k)):
        _documents.check_total(name, starts[-1:], starts[-1:] == x.shape[0] * x.shape[1])
    packed = (x.flatten(0, 1) for x in (q, k, v))
    out = foveal.attention(*packed, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, **options)
    return out.unflatten(0, q.shape[:2])


def _check_same_documents(starts_q: Tensor, starts_k: Tensor | None, queries_are_keys: bool) -> None:
    if not queries_are_keys:
        raise ValueError(
            "beside a bias, or a mask that is dense or two-way, cu_seq_lens_q needs as many keys as queries"
        )
    if starts_k is None or starts_k is starts_q:
        return
    message = "beside a mask or a bias, cu_seq_lens_k must equal cu_seq_lens_q"
    if starts_k.shape != starts_q.shape:
        raise ValueError(f"{message}; their shapes are {list(starts_k.shape)} and {list(starts_q.shape)}")
    require((starts_k == starts_q)[None], message, starts_k)


def _window(size: int | tuple[int, int] | None) -> tuple[int | None, ...] | None:
    """An int counts the query's own key. A pair is flash attention's (left, right), with -1 for no limit."""
    if isinstance(size, tuple):
        return tuple(None if side < 0 else side for side in size)
    return None if size is None else (size - 1, size - 1)


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    bias = bias if bias.requires_grad else unexpanded(bias)
    return bias if bias.dtype == q.dtype else bias.float()


def _hint(length: int | Tensor | None) -> int | None:
    """Reading a tensor would synchronise, and the answer is right without it."""
    return None if isinstance(length, Tensor) else length
