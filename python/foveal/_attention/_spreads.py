"""Options whose Python type is a pair or a union, which an operator's schema cannot express."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from foveal._runtime import _scalars


@dataclass(frozen=True)
class Spread:
    """Carries one option as several operator arguments."""

    # Each argument's name and schema type.
    types: dict[str, str]
    # From the option's value to its arguments by name, leaving out any that are None.
    split: Callable[[Any], dict[str, Any]]
    # From the arguments, in order, back to the value.
    join: Callable[..., Any]


def _split_window(window: Any) -> dict[str, Any]:
    wanted = "a pair (left, right), each an int or None"
    if not isinstance(window, (tuple, list)):
        _scalars.refuse(window, "window", wanted)
    if len(window) != 2:
        raise ValueError(f"window is {window!r}; it must be {wanted}")
    return {
        name: _scalars.integer(side, "a side of window", "an int or None")
        for name, side in zip(("window_left", "window_right"), window, strict=True)
        if side is not None
    }


def _join_window(left: int | None, right: int | None) -> tuple[int | None, int | None] | None:
    return None if left is None and right is None else (left, right)


def _split_align(align: Any) -> dict[str, Any]:
    if isinstance(align, str):
        return {"align_corner": align}
    if isinstance(align, Tensor):
        return {"align": align}
    return {"align_diagonal": _scalars.integer(align, "align", "a str, an int or a tensor")}


def _join_align(corner: str | None, diagonal: int | None, diagonals: Tensor | None) -> Any:
    return corner if corner is not None else diagonal if diagonal is not None else diagonals


WINDOW = Spread({"window_left": "SymInt", "window_right": "SymInt"}, _split_window, _join_window)
ALIGN = Spread(
    {"align_corner": "str", "align_diagonal": "SymInt", "align": "Tensor"}, _split_align, _join_align
)
