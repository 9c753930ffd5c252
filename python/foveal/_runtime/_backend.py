"""The choice of back end."""

import threading
from collections import deque
from dataclasses import dataclass
from typing import Literal

import torch

from foveal import _torch

_DEVICE_TYPES = {"cpu": "cpu", "sm80": "cuda", "sm90": "cuda"}


@dataclass
class _Block:
    """One run of a `with use_backend(...)` block."""

    backend: str
    # The autograd node that was running when the block was entered; None outside a backward pass.
    opened_by: int | None
    # Autograd numbers its nodes as it makes them. Those made in this block lie in [first_node, end_node).
    first_node: int
    end_node: float = float("inf")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None
        self.outer_backends: tuple[str | None, ...] = ()
        self.blocks: list[_Block] = []


_thread = _ThreadState()
# Shared, because a backward pass on a GPU runs on autograd's own threads.
_recent_blocks: deque[_Block] = deque(maxlen=1024)


class use_backend:
    """A context manager that makes this thread's attention calls use one back end: "cpu", "sm80" or "sm90".

    A call that the back end cannot serve raises ValueError. A backward uses its forward's back end wherever
    it runs, and so does a forward that activation checkpointing repeats.
    """

    def __init__(self, backend: Literal["cpu", "sm80", "sm90"]) -> None:
        if not isinstance(backend, str) or backend not in _DEVICE_TYPES:
            raise ValueError(f"backend is {backend!r}; it must be one of {list(_DEVICE_TYPES)}")
        self._backend = backend

    def __enter__(self) -> None:
        _thread.outer_backends = (*_thread.outer_backends, _thread.backend)
        _thread.backend = self._backend
        if not torch.compiler.is_compiling():
            block = _Block(self._backend, _torch.running_node_number(), _torch.next_node_number())
            _thread.blocks.append(block)
            _recent_blocks.append(block)

    def __exit__(self, *exception: object) -> None:
        _thread.backend = _thread.outer_backends[-1]
        _thread.outer_backends = _thread.outer_backends[:-1]
        if not torch.compiler.is_compiling():
            _thread.blocks.pop().end_node = _torch.next_node_number()


def chosen_backend(q: torch.Tensor) -> str | None:
    """The back end that a forward call must use; None leaves the choice to the core."""
    if torch.compiler.is_compiling() or not _recent_blocks:
        return _thread.backend
    node = _torch.running_node_number()
    if node is None or (_thread.blocks and _thread.blocks[-1].opened_by == node):
        return _thread.backend
    # A forward inside a backward pass is a recomputation: it belongs to the block that made the running node.
    # Each thread numbers its own nodes, so the device test keeps another thread's block from failing it.
    for block in reversed(tuple(_recent_blocks)):
        if block.first_node <= node < block.end_node and _DEVICE_TYPES[block.backend] == q.device.type:
            return block.backend
    return None
