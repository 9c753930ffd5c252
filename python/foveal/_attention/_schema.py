"""The options as a flat list of operator arguments, derived from the option table."""

from collections.abc import Callable, Sequence
from typing import Any

from foveal._attention._options import LEARNABLE, TABLE, Options
from foveal._attention._spreads import Spread
from foveal._runtime import _scalars
from foveal._runtime._tensors import check_tensor

_SPREADS = {name: option.schema for name, option in TABLE.items() if isinstance(option.schema, Spread)}

_SCALAR_READERS: dict[str, Callable[[Any, str], Any]] = {
    "float": _scalars.real,
    "SymInt": _scalars.integer,
    "bool": _scalars.flag,
    "str": _scalars.text,
}


def _argument_types() -> dict[str, str]:
    types = dict.fromkeys(LEARNABLE, "Tensor")
    for name, option in TABLE.items():
        if isinstance(option.schema, Spread):
            types |= option.schema.types
        elif option.schema is not None:
            types[name] = option.schema
    return types


# Each argument's schema type. The learnable ones come first.
ARGUMENT_TYPES = _argument_types()


def flatten(options: Options) -> list[Any]:
    arguments: Options = {}
    for name, value in options.items():
        if value is not None:
            parts = _SPREADS[name].split(value) if name in _SPREADS else {name: value}
            for part, argument in parts.items():
                arguments[part] = _checked(argument, part)
    return [arguments.get(name) for name in ARGUMENT_TYPES]


def _checked(value: Any, name: str) -> Any:
    if ARGUMENT_TYPES[name] != "Tensor":
        return _SCALAR_READERS[ARGUMENT_TYPES[name]](value, name)
    check_tensor(value, name)
    return value


def unflatten(arguments: Sequence[Any]) -> Options:
    options = {name: x for name, x in zip(ARGUMENT_TYPES, arguments, strict=True) if x is not None}
    for name, spread in _SPREADS.items():
        if (value := spread.join(*[options.pop(part, None) for part in spread.types])) is not None:
            options[name] = value
    return options
