"""The function that transformers calls once a forward pass, for each kind of layer, to make its mask."""

import functools
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils import is_tracing

from foveal.compat.transformers import _viewers


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: _viewers.Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Tensor | None:
    """Packed `Viewers` where the predicate and the model allow it, and otherwise a dense mask."""
    form = "dense" if config is None else _form_for(type(config))
    keys = torch.arange(kv_length, device=device)[None] + kv_offset
    viewers = _viewers.of_predicate(mask_function, keys) if form == "any" else None
    if viewers is None:
        dense: Any = masking_utils.eager_mask if form == "additive" else masking_utils.sdpa_mask
        return dense(
            *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=allow_is_bidirectional_skip and form != "additive",
            device=device,
            **others,
        )

    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if real is not None:
        real = real[:, kv_offset : kv_offset + kv_length].bool()
    # A static cache's offset is a tensor.
    ends_align = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    only_causal = mask_function is masking_utils.causal_mask_function and ends_align
    unmasked = mask_function is masking_utils.bidirectional_mask_function and allow_is_bidirectional_skip
    if (only_causal or unmasked) and (real is None or (not is_tracing(real) and real.all())):
        return _viewers.only_causal(batch_size, device) if only_causal else None
    first, end = viewers.first - q_offset, viewers.end - q_offset
    if real is not None:
        # Hidden through both of a column mask's slots, padding never spoils the skipping of a tile.
        first, end = first.where(real, q_length), end.where(real, 0)
    return _viewers.Viewers(first, end).packed().expand(batch_size, -1, -1, -1)


@torch.compiler.assume_constant_result
def _form_for(config_class: type) -> str:
    return _accepted_form(config_class)


@functools.cache
def _accepted_form(config_class: type) -> Literal["any", "dense", "additive"]:
    """Some models compute with their mask. One that can take flash's or flex's only passes it on."""
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
    if models and not any(model._can_set_attn_implementation() for model in models):
        raise ValueError(
            f"{models[0].__name__} does not use transformers' attention interface, so it cannot run with "
            'attn_implementation="foveal"'
        )
    if any(model._supports_flash_attn or model._supports_flex_attn for model in models):
        return "any"
    return "dense" if any(model._supports_sdpa for model in models) else "additive"


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
