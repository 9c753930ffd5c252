"""Adapts a model's module when the model first asks for foveal, since transformers imports it on demand."""

import functools
import sys
from types import ModuleType
from typing import Any, NoReturn

from transformers import PreTrainedModel

from foveal.compat.transformers import _block_selection, _flash_branches, _selection
from foveal.compat.transformers._names import NAMES

_choose = PreTrainedModel.get_correct_attn_implementation


def adapt_new_models() -> None:
    """Each model calls this method before it builds its layers, and in `set_attn_implementation`."""
    PreTrainedModel.get_correct_attn_implementation = _choose_and_adapt  # type: ignore[method-assign]


@functools.wraps(_choose)
def _choose_and_adapt(self: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
    name = _choose(self, *arguments, **keywords)
    if name in NAMES:
        for base in type(self).__mro__:
            if base.__module__.startswith("transformers.models."):
                _adapt(sys.modules[base.__module__])
    return name


@functools.cache
def _adapt(module: ModuleType) -> None:
    _flash_branches.take_those_that_suit(module)
    _selection.spare_the_dense_mask(module)
    _block_selection.keep_the_padding(module)
    # Some models look their layers' class up by the name, and would end in a bare KeyError.
    for name, table in vars(module).items():
        if name.endswith("_ATTENTION_CLASSES"):
            table.update(dict.fromkeys(NAMES, functools.partial(_refuse, table["eager"], tuple(table))))


def _refuse(layer_class: type, choices: tuple[str, ...], *arguments: Any, **keywords: Any) -> NoReturn:
    raise ValueError(
        f"{layer_class.__name__} does not use transformers' attention interface, so it cannot run with "
        f'attn_implementation="foveal"; it takes {" or ".join(map(repr, choices))}'
    )
