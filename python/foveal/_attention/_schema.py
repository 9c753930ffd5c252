"""The options as operator arguments, derived from the option table.

Users store programs that call the forward operator, so its schema may only grow. Every option defaults to
None. Scalars are keywords, in any order. Tensors must be positional, so a new one goes last.
"""

from collections.abc import Callable, Sequence
from typing import Any

from foveal._attention._options import TABLE, Options
from foveal._attention._spreads import Spread
from foveal._functions._program import CAPTURED
from foveal._runtime import _scalars
from foveal._runtime._tensors import check_tensor

# Only ever append to this.
SETTLED_TENSORS = (
    *("bias", "second_bias", "sinks", "cu_seqlens_q", "cu_seqlens_k", "page_table", "starts_k", "seqlens_q"),
    *("seqlens_k", "align", "column_mask", "mask", "alibi_slopes", "k_scale", "v_scale", "rng_state"),
    *("column_ranks", "key_indices"),
    *("score_tensors", "mask_tensors", "block_lists", "block_classes"),
    "q_scale",
)

# A schema may have only 64 arguments, so these options share some. A call gives the first few of each.
LISTS = {
    "score_tensors": CAPTURED["score"],
    "mask_tensors": CAPTURED["mask"],
    "block_lists": ("block_mask", "block_counts", "block_whole_indices", "block_whole_counts"),
}
_LISTED = frozenset(name for names in LISTS.values() for name in names)

_SPREADS = {name: option.schema for name, option in TABLE.items() if isinstance(option.schema, Spread)}

_SCALAR_READERS: dict[str, Callable[[Any, str], Any]] = {
    "float": _scalars.real,
    "SymInt": _scalars.integer,
    "bool": _scalars.flag,
    "str": _scalars.text,
    **dict.fromkeys(["SymInt[]", "float[]"], lambda numbers, name: list(numbers)),
}


def _argument_types() -> dict[str, str]:
    types = dict.fromkeys(SETTLED_TENSORS, "Tensor")
    for name, option in TABLE.items():
        if isinstance(option.schema, Spread):
            types |= option.schema.types
        elif option.schema is not None:
            types[name] = option.schema
    return types


_TYPES = _argument_types()
TENSORS = tuple(name for name, kind in _TYPES.items() if kind == "Tensor" and name not in _LISTED)


def declaration(leading: str, keywords: Sequence[str] = ()) -> str:
    """The arguments of an operator that takes the options after its own `leading` ones and `keywords`."""
    tensors = [f"Tensor{'[]' * (name in LISTS)}? {name}=None" for name in TENSORS]
    scalars = [f"{kind}? {name}=None" for name, kind in _TYPES.items() if kind != "Tensor"]
    return ", ".join([leading, *tensors, "*", *keywords, *scalars])


def flatten(options: Options) -> tuple[list[Any], Options]:
    """The positional arguments and the keywords."""
    arguments: Options = {}
    for name, value in options.items():
        if value is not None:
            parts = _SPREADS[name].split(value) if name in _SPREADS else {name: value}
            for part, argument in parts.items():
                arguments[part] = _checked(argument, part)
    return [
        _pop_list(arguments, LISTS[name]) if name in LISTS else arguments.pop(name, None) for name in TENSORS
    ], arguments


def _pop_list(arguments: Options, names: Sequence[str]) -> list[Any] | None:
    return [arguments.pop(name) for name in names if name in arguments] if names[0] in arguments else None


def by_name(tensors: Sequence[Any]) -> Options:
    """The positional arguments in order, with their lists spread. The dispatcher omits trailing Nones."""
    named: Options = {}
    for name, value in zip(TENSORS, tensors, strict=False):
        if name in LISTS and value is not None:
            named.update(zip(LISTS[name], value, strict=False))
        else:
            named[name] = value
    return named


def _checked(value: Any, name: str) -> Any:
    if _TYPES[name] != "Tensor":
        return _SCALAR_READERS[_TYPES[name]](value, name)
    check_tensor(value, name)
    return value


def unflatten(tensors: Sequence[Any], keywords: Options) -> Options:
    """Keywords that are not options are ignored."""
    arguments = by_name(tensors) | keywords
    options = {name: x for name, x in arguments.items() if x is not None and name in _TYPES}
    for name, spread in _SPREADS.items():
        if (value := spread.join(*[options.pop(part, None) for part in spread.types])) is not None:
            options[name] = value
    return options


def names_in_use(tensors: Sequence[Any], keywords: Options) -> str:
    """For a saved program. In loading one, PyTorch silently drops the arguments that the schema lacks."""
    return " ".join([*[name for name, x in by_name(tensors).items() if x is not None], *keywords])


def check_known(names: str) -> None:
    for name in names.split():
        if name not in _TYPES:
            raise ValueError(
                f"this program passes {name} to foveal's attention, but this release has no such option; "
                "load it with the release that saved it, or a later one"
            )
