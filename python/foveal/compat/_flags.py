"""Flags as the replaced libraries take them. Paddle's drop-in uses this without PyTorch."""

from typing import Any


def flag(value: Any, name: str) -> bool:
    """Their callers also pass None, 0 and 1. Anything else is a slip, such as "no", that would mean True."""
    if value is True or value is False:
        return value
    if value is None:
        return False
    if all(size == 1 for size in getattr(value, "shape", ())) and (value == 0 or value == 1):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; it must be True or False")
