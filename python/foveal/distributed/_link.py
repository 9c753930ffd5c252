"""Moves tensors among ranks. Every transfer is one all-to-all, which both gloo and NCCL provide."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

# A transfer under way. Calling it waits, and returns what arrived.
Arrival: TypeAlias = Callable[[], Tensor]


class Link(Protocol):
    """One rank's connection to all the ranks."""

    rank: int
    size: int

    def start(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        """Deals out a contiguous vector. `sent` and `received` count the elements for each rank."""


class GroupLink:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def start(self, outgoing: Tensor, sent: Sequence[int], received: Sequence[int]) -> Arrival:
        incoming = outgoing.new_empty(sum(received))
        # As bytes, because each back end of torch.distributed lacks some dtypes.
        work = dist.all_to_all_single(
            incoming.view(torch.uint8),
            outgoing.as_strided(outgoing.shape, (1,)).view(torch.uint8),
            [count * outgoing.itemsize for count in received],
            [count * outgoing.itemsize for count in sent],
            group=self._group,
            async_op=True,
        )

        def wait() -> Tensor:
            work.wait()
            return incoming

        return wait


def link_to(group: dist.ProcessGroup | DeviceMesh | None) -> Link:
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ValueError(
                "group is None, and there is no default one; call torch.distributed.init_process_group first"
            )
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} dimensions; pick one, as in mesh['context']")
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r}; it must be a ProcessGroup that this rank belongs to, or a DeviceMesh of "
            "one dimension"
        )
    return GroupLink(group)


def pass_on(link: Link, x: Tensor, shape: Sequence[int]) -> Arrival:
    """Sends x to the next rank, and receives a tensor of this shape from the previous one."""
    sent, received = [0] * link.size, [0] * link.size
    sent[(link.rank + 1) % link.size], received[link.rank - 1] = x.numel(), math.prod(shape)
    arrival = link.start(x.resolve_neg().contiguous().view(-1), sent, received)
    return lambda: arrival().view(shape)


def swap(link: Link, pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Callable[[], list[Tensor]]:
    """Sends a piece to each rank, and receives from each a tensor of the shape given for it."""
    sent, received = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
    outgoing = pieces[0].new_empty(sum(sent))
    for slot, piece in zip(outgoing.split(sent), pieces, strict=True):
        slot.view(piece.shape).copy_(piece)
    arrival = link.start(outgoing, sent, received)
    return lambda: [flat.view(shape) for flat, shape in zip(arrival().split(received), shapes, strict=True)]


def gather(link: Link, x: Tensor) -> Tensor:
    """Stacks every rank's vector x."""
    counts = [len(x)] * link.size
    return link.start(x.repeat(link.size), counts, counts)().view(link.size, -1)
