"""What the adapter has to know of a model or a layer, and transformers does not pass."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

Form = Literal["any", "dense", "additive"]

# These say that they take flex's mask, but merge any other with scores of their own.
_COMPUTE_WITH_MASK = ("doge",)

# These give each image a block id of its own. PaliGemma and Molmo2 give one id to tokens that lie apart.
_BLOCKS_ARE_RUNS = ("gemma3", "gemma4", "diffusion_gemma", "molmo3")


@torch.compiler.assume_constant_result
def mask_form(config_class: type) -> Form:
    return _mask_form(config_class)


@functools.cache
def _mask_form(config_class: type) -> Form:
    """Some models compute with their mask. One that can take flash's or flex's only passes it on."""
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
    if models and not any(model._can_set_attn_implementation() for model in models):
        raise ValueError(
            f"{models[0].__name__} does not use transformers' attention interface, so it cannot run with "
            'attn_implementation="foveal"'
        )
    if getattr(config_class, "model_type", None) in _COMPUTE_WITH_MASK:
        return "additive"
    if any(model._supports_flash_attn or model._supports_flex_attn for model in models):
        return "any"
    return "dense" if any(model._supports_sdpa for model in models) else "additive"


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def blocks_are_runs(config: Any) -> bool:
    return config.model_type.startswith(_BLOCKS_ARE_RUNS)


def keeps_to_window(layer: Any) -> bool:
    """DiffusionGemma's decoder passes its cache's window, and no mask because it sees all of that cache."""
    return type(layer).__name__ != "DiffusionGemmaDecoderTextAttention"


@torch.compiler.assume_constant_result
def attention_keywords(layer_class: type) -> tuple[str, ...]:
    """Keywords that change this layer's attention. A layer also passes on whatever else its caller got."""
    return _attention_keywords(layer_class)


@functools.cache
def _attention_keywords(layer_class: type) -> tuple[str, ...]:
    names = ["sinks"]
    for base in layer_class.__mro__:
        if eager := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            names += inspect.signature(eager).parameters
    return tuple(names)


def reads_text(config: Any) -> bool:
    """False for a vision or audio tower, to which transformers hands the text's keywords too."""
    if not hasattr(config, "vocab_size") or config.base_config_key in ("vision_config", "encoder_config"):
        return False
    return has_source(config) or not (hasattr(config, "num_mel_bins") or hasattr(config, "conv_dim"))


def has_source(config: Any) -> bool:
    """Whether this is an encoder-decoder, or the decoder of one."""
    return any(
        getattr(config, flag, False) for flag in ("is_encoder_decoder", "is_decoder", "add_cross_attention")
    )


def may_cross(layer: Any, config: Any) -> bool:
    """Whether the keys may be other tokens than the queries. Equal lengths prove nothing."""
    if "Cross" in type(layer).__name__ or getattr(layer, "is_cross_attention", False):
        return True
    return not getattr(layer, "is_causal", False) and (
        getattr(layer, "is_decoder", False) or has_source(config)
    )
