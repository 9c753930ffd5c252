"""The seam between frameworks. `_on_paddle` and `_on_torch` are its two sides."""

import importlib
import os
import sys
from typing import Any, Protocol, TypeAlias

# A paddle.Tensor or a torch.Tensor.
Tensor: TypeAlias = Any


class Framework(Protocol):
    # `paddle` or `torch`, for the functions that both spell alike.
    ops: Any

    def check_tensor(self, value: object, name: str) -> None: ...

    def autocast(self, x: Tensor) -> Tensor: ...

    def flag(self, name: str, default: int) -> int:
        """One of Paddle's FLAGS_ settings."""

    def draw_rng_state(self, like: Tensor, rng_name: str) -> Tensor:
        """int64 [2] on `like`'s device."""

    def run(self, native_pass: Any, tensors: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        """Supplies the workspace and the stream."""

    def differentiate(self, passes: Any, *inputs: Tensor) -> Tensor:
        """The output of `passes.forward`, with `passes.backward` as its derivative."""


def framework_of(value: object, name: str) -> Framework:
    for package in ("paddle", "torch"):
        if (module := sys.modules.get(package)) and isinstance(value, getattr(module, "Tensor", ())):
            return importlib.import_module(f"foveal.compat.paddle._on_{package}")
    raise TypeError(
        f"{name} has type {type(value).__name__}; it must be a dynamic-mode paddle.Tensor or a torch.Tensor"
    )


def flag_from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    value = {"true": "1", "false": "0"}.get(text.lower(), text)
    if not value.isdecimal():
        raise ValueError(f"{name} is {text!r}; it must be a number, true or false")
    return int(value)
