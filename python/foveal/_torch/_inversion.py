"""Importing this lets torch.compile trace `~x` for a plain Python object, which torch 2.11 cannot."""

from typing import Any

import torch
from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable


def _call_invert(_: Any, translator: Any, operand: Any) -> Any:
    if not isinstance(operand, UserDefinedObjectVariable):
        return None
    return operand.call_method(translator, "__invert__", [], {})


if torch.__version__ < "2.16" and not hasattr(BuiltinVariable, "call_invert"):
    BuiltinVariable.call_invert = _call_invert  # type: ignore[attr-defined]
