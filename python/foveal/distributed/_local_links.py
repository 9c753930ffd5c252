"""Stand-ins for a process group, so that one process on one device can play every rank."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from foveal.distributed._link import Arrival

Result = TypeVar("Result")


@dataclass
class EchoLink:
    """Hands back whatever is sent, at no cost, and counts it. For timing: the results are wrong."""

    rank: int
    size: int
    bytes_sent: int = 0

    def start(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        self.bytes_sent += (sum(sent) - sent[self.rank]) * outgoing.itemsize
        return lambda: outgoing


@dataclass
class ThreadLink:
    """Copies among threads. On a GPU they share the default stream, which keeps their work in order."""

    rank: int
    size: int
    posted: list[Sequence[Tensor]]
    barrier: threading.Barrier

    def start(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        self.posted[self.rank] = outgoing.split(list(sent))
        self.barrier.wait()
        incoming = torch.cat([pieces[self.rank] for pieces in self.posted])
        self.barrier.wait()
        return lambda: incoming


def on_threads(ranks: int, work: Callable[[ThreadLink], Result]) -> list[Result]:
    """Each rank's result. If one rank raises, the others stop waiting for it."""
    posted: list[Sequence[Tensor]] = [()] * ranks
    barrier = threading.Barrier(ranks)
    errors: list[BaseException] = []

    def run(rank: int) -> Result:
        try:
            # Autograd has one thread for each GPU, on which a rank's backward would block all the others.
            with torch.autograd.set_multithreading_enabled(False):
                return work(ThreadLink(rank, ranks, posted, barrier))
        except BaseException as error:
            errors.append(error)
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    if errors:
        raise errors[0]
    return [future.result() for future in futures]
