"""Importing this makes torch.compile treat the stand-ins of a score or mask function as Python does.

Left alone, it refuses several operators on plain objects, takes `i == n` for False if n is symbolic, and
drops an autograd.Function's backward. Other objects are not affected.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SymNodeVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.misc import AutogradFunctionVariable

from foveal._functions._operations import OPERATIONS, look_up
from foveal._functions._trace import Traced

_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_MIRRORS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}

# Each operator's methods, for a stand-in on the left and on the right.
_METHODS = {
    operator.invert: ("__invert__",),
    **{getattr(operator, name): (f"__{name}__", f"__{mirror}__") for name, mirror in _MIRRORS.items()},
    **{
        getattr(operator, f"__{in_place}{name}__"): (f"__{name}__", f"__r{name}__")
        for name in _BINARY.split()
        for in_place in ("", "i")
    },
}

_their_make_handler = BuiltinVariable._make_handler
_their_call_apply = AutogradFunctionVariable.call_apply
# Newer releases compare the entries of lists and tuples with this.
_their_compare: Any = getattr(SymNodeVariable, "tp_richcompare_impl", None)


def _is_traced(variable: Any) -> bool:
    # Realising a lazy variable would add guards to code that has nothing to do with us.
    if not variable.is_realized():
        return issubclass(variable.peek_type(), Traced)
    variable = variable.realize()
    return isinstance(variable, UserDefinedObjectVariable) and issubclass(type(variable.value), Traced)


def _own_call(function: Any, operands: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    if function is operator.getitem:
        tensor, index = operands
        if not tensor.is_tensor():
            return None
        entries = index.items if isinstance(index, TupleVariable) else [index]
        return (look_up, [tensor, index]) if any(map(_is_traced, entries)) else None
    for method, ordered in zip(_METHODS[function], (operands, operands[::-1]), strict=False):
        if _is_traced(ordered[0]):
            return OPERATIONS[method], list(ordered)
    return None


def _make_handler(function: Any, *others: Any) -> Any:
    theirs = _their_make_handler(function, *others)
    if function is not operator.getitem and function not in _METHODS:
        return theirs

    def handler(translator: Any, operands: Any, keywords: Any) -> Any:
        own = None if keywords else _own_call(function, operands)
        if own is None:
            return theirs(translator, operands, keywords)
        return VariableTracker.build(translator, own[0]).call_function(translator, own[1], {})

    return handler


def _call_apply(self: Any, translator: Any, arguments: Any, keywords: Any) -> Any:
    if not any(map(_is_traced, [*arguments, *keywords.values()])):
        return _their_call_apply(self, translator, arguments, keywords)
    with torch.no_grad():
        return _their_call_apply(self, translator, arguments, keywords)


def _compare(self: Any, translator: Any, other: Any, *rest: Any) -> Any:
    if _is_traced(other):
        return ConstantVariable.create(NotImplemented)
    return _their_compare(self, translator, other, *rest)


BuiltinVariable._make_handler = staticmethod(_make_handler)  # type: ignore[method-assign, assignment]
BuiltinVariable.call_function_handler_cache.clear()
AutogradFunctionVariable.call_apply = _call_apply  # type: ignore[method-assign, assignment]
if _their_compare is not None:
    SymNodeVariable.tp_richcompare_impl = _compare  # type: ignore[attr-defined]
