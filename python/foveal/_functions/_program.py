"""Runs a user's function on stand-ins, and gives the program as options of a call."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from foveal import _native
from foveal._functions import _operations  # noqa: F401
from foveal._functions._trace import INTEGER, REAL, TRUTH, Trace, Value, readable, refuse

Role: TypeAlias = Literal["score", "mask"]

# The options that hold the tensors which each function captures.
CAPTURED = {
    role: tuple(f"{role}_tensor_{number}" for number in range(_native.max_captured_tensors))
    for role in ("score", "mask")
}
_OWN_FOLDERS = (Path(__file__).parents[1], Path(torch.__file__).parent)


def traced(
    function: Callable[..., Any], role: Role, device: torch.device, within: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The program is the option `score_mod` or `mask_mod`. What it captures goes in options beside that.

    If the options `within` hold a mask function, a pair must pass that one too.
    """
    name = f"{role}_mod"
    if not callable(function):
        raise TypeError(f"{name} has type {type(function).__name__}; it must be a function")
    trace = Trace(device)
    earlier = _resume(trace, within) if within is not None and name in within else None
    arguments = [Value(trace, axis, INTEGER) for axis in "bhij"]
    if role == "score":
        arguments = [Value(trace, "score", REAL), *arguments]
    if torch.compiler.is_dynamo_compiling():
        from foveal._torch import _traced_values  # noqa: F401
    try:
        result = function(*arguments)
        if result is None:
            refuse("it returns nothing")
        result = trace.traced(result)
        if type(result) is not Value:
            refuse("it returns a whole row", "return one element")
        if role == "mask" and result.kind != TRUTH:
            refuse("it returns a number", "return a bool, which is True where a key is visible")
    except TypeError as error:
        if torch.compiler.is_dynamo_compiling():
            raise
        raise TypeError(f"{name} cannot be traced: {error}{_users_line(error)}") from error

    if earlier is not None:
        result = trace.emit("and", TRUTH, earlier, result)
    if len(trace.tensors) > len(CAPTURED[role]):
        raise ValueError(
            f"{name} captures {len(trace.tensors)} tensors, but may capture at most {len(CAPTURED[role])}; "
            "stack some of them"
        )
    options: dict[str, Any] = {name: "\n".join([*trace.lines, f"return {result.name}"])}
    if trace.integers:
        options[f"{role}_integers"] = tuple(trace.integers)
    if trace.reals:
        options[f"{role}_floats"] = tuple(trace.reals)
    for slot, tensor in zip(CAPTURED[role], trace.tensors, strict=False):
        # Under vmap a tensor does not show that it requires grad.
        tensor = tensor.detach() if role == "mask" and tensor.is_floating_point() else tensor
        options[slot] = readable(tensor, device)
    return options


def _resume(trace: Trace, options: dict[str, Any]) -> Value:
    """Starts the trace with a mask function's program, and gives its result."""
    lines = options["mask_mod"].split("\n")
    trace.lines = list(lines[:-1])
    trace.integers, trace.reals = list(options.get("mask_integers", ())), list(options.get("mask_floats", ()))
    trace.tensors = [options[name] for name in CAPTURED["mask"] if name in options]
    return Value(trace, lines[-1].split(" ")[1], TRUTH)


def _users_line(error: Exception) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(map(Path(frame.filename).is_relative_to, _OWN_FOLDERS)):
            return f"\n  {frame.filename}, line {frame.lineno}: {frame.line}"
    return ""
