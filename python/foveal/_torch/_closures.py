"""Reads the variables that a function has captured, also under torch.compile."""

from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import NestedUserFunctionVariable

_DYNAMO_READS_CELLS = torch.__version__ >= "2.16"


def captured(function: Any, name: str) -> Any:
    index = function.__code__.co_freevars.index(name)
    value = None
    if torch.compiler.is_dynamo_compiling() and not _DYNAMO_READS_CELLS:
        comptime(_set_value)
    return function.__closure__[index].cell_contents if value is None else value


def _set_value(context: Any) -> None:
    """Sets `value` in `captured` for a function made in the traced code, which has no `__closure__` yet."""
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function: Any = frame.symbolic_locals["function"].realize()
    if isinstance(function, NestedUserFunctionVariable):
        cell = function.closure.items[frame.symbolic_locals["index"].as_python_constant()]  # type: ignore[union-attr]
        frame.symbolic_locals["value"] = frame.output.side_effects.load_cell(cell)
