"""foveal.distributed.Sharding."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from foveal._runtime._tensors import check_tensor
from foveal._torch._untraced import untraced
from foveal.distributed._agreement import agree, sharing_refusals
from foveal.distributed._all_to_all import AllToAll
from foveal.distributed._link import link_to, swap
from foveal.distributed._parts import join, resized, take
from foveal.distributed._ring import Ring
from foveal.masks._arguments import Device, check_count

_SCHEDULES: dict[str, type[Ring | AllToAll]] = {"ring": Ring, "all_to_all": AllToAll}


class Sharding:
    """Which of `length` rows each rank holds, and how attention moves data among the ranks.

    Making one costs no communication. Ranks hold equally many rows, give or take one. Which rows those are is
    the strategy's choice, so go by `shard` and `positions`.

    Args:
        length: The rows of the whole sequence, or of all packed sequences together.
        strategy: "ring" passes keys and values from rank to rank. "all_to_all" gives each rank all the rows
            of some heads.
        group: A ProcessGroup or a DeviceMesh of one dimension. None is the default group.
    """

    def __init__(
        self,
        length: int,
        *,
        strategy: Literal["ring", "all_to_all"] = "ring",
        group: ProcessGroup | DeviceMesh | None = None,
    ) -> None:
        check_count("length", length)
        if not isinstance(strategy, str) or strategy not in _SCHEDULES:
            raise ValueError(f"strategy is {strategy!r}; it must be one of {list(_SCHEDULES)}")
        self._length, self._strategy, self._link = length, strategy, link_to(group)
        self._schedule = _SCHEDULES[strategy](self._link, length)
        self._own_rows = self._schedule.rows[self._link.rank]

    @property
    def length(self) -> int:
        return self._length

    @property
    def strategy(self) -> str:
        return self._strategy

    def __repr__(self) -> str:
        return (
            f"<Sharding of {self.length} rows, {self.strategy}, rank {self._link.rank} of {self._link.size}>"
        )

    def positions(self, device: Device | None = None) -> Tensor:
        """int64: the index in the whole of each row that this rank holds, in rising order."""
        rows = self._own_rows
        return torch.arange(len(rows), device=device) * rows.step + rows.start

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """A contiguous copy of this rank's rows of x, which has all of them along `dim`. Differentiable."""
        check_tensor(x, "x")
        _check_size(x, "x", dim, self.length, "the sharding's length")
        return take(x, dim, self._own_rows).clone(memory_format=torch.contiguous_format)

    @torch.compiler.disable
    def unshard(self, x: Tensor, dim: int = 1) -> Tensor:
        """The inverse of `shard`, which every rank must call.

        The backward keeps this rank's rows of the gradient: it takes every rank to compute the same loss.
        """
        check_tensor(x, "x")
        with sharing_refusals(self._link, x.device):
            self._check_shard(x, "x", dim)
        tensor = f"{x.dtype} {resized(x, dim, self.length)}"
        agree(self._link, x.device, {**self._facts("unshard"), "x": tensor, "dim": dim % x.ndim})
        return _Unshard.apply(x, self, dim)

    def _check_shard(self, x: Tensor, name: str, dim: int) -> None:
        share = f"rank {self._link.rank}'s share of {self.length} rows"
        _check_size(x, name, dim, len(self._own_rows), share)

    def _facts(self, call: str) -> dict[str, object]:
        return {"the call": call, "strategy": self.strategy, "length": self.length}


def _check_size(x: Tensor, name: str, dim: int, size: int, meaning: str) -> None:
    if not isinstance(dim, int):
        raise TypeError(f"dim has type {type(dim).__name__}; it must be an int")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"dim is {dim}, but {name} has shape {list(x.shape)}; it must be the axis of the rows"
        )
    if x.shape[dim] != size:
        raise ValueError(
            f"{name} has shape {list(x.shape)}; its size along axis {dim % x.ndim} must be {size}, {meaning}"
        )


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Sharding, dim: int) -> Tensor:
        ctx.sharding, ctx.dim = sharding, dim
        rows = sharding._schedule.rows
        arrival = swap(sharding._link, [x] * len(rows), [resized(x, dim, len(part)) for part in rows])
        return join(arrival(), dim, rows)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.sharding.shard(grad, ctx.dim), None, None
