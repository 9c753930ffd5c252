"""Lets `foveal warm` intercept every call that computes something in the extension module.

Callers write `_hook.core.forward(...)`, so an ordinary call pays for one attribute lookup. Needs no torch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from foveal import _native


class Core(Protocol):
    """These take the arguments of their namesakes in `_native`."""

    def forward(
        self, tensors: Any, options: Any, to_capsule: Any, get_workspace: Any, stream: int, threads: int, /
    ) -> None: ...
    def backward(
        self, tensors: Any, options: Any, to_capsule: Any, get_workspace: Any, stream: int, threads: int, /
    ) -> None: ...
    def append_kv(self, call: Any, to_capsule: Any, stream: int, threads: int, /) -> None: ...
    def classify(self, call: Any, to_capsule: Any, stream: int, threads: int, /) -> None: ...
    def merge(self, call: Any, to_capsule: Any, stream: int, threads: int, /) -> None: ...
    def quantise(self, call: Any, to_capsule: Any, stream: int, threads: int, /) -> None: ...
    def softmax(self, call: Any, to_capsule: Any, stream: int, threads: int, /) -> None: ...


core: Core = _native


@contextlib.contextmanager
def routed_to(other: Core) -> Iterator[None]:
    """Sends the calls of every thread, front end and adapter to `other`."""
    global core
    previous, core = core, other
    try:
        yield
    finally:
        core = previous
