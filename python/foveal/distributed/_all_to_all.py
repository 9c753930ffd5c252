"""The all-to-all strategy: ranks trade some rows of all heads for all rows of some heads, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal._attention import _explicit
from foveal._attention._options import BIASES, LEARNABLE, Options
from foveal.distributed._heads import can_apply, options_of_heads, share_heads, take_heads
from foveal.distributed._link import Arrival, Link, swap
from foveal.distributed._parts import HEADS, ROWS, even_ranges, join, resized, take


class AllToAll:
    """One rank's schedule. It takes normalised options, which describe the whole call."""

    def __init__(self, link: Link, length: int) -> None:
        self._link = link
        self.rows = even_ranges(length, link.size)

    def check(self, options: Options) -> None:
        for name in options:
            if not can_apply(name):
                raise ValueError(f"the all_to_all strategy cannot apply {name}; strategy='ring' can")

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out_dtype: torch.dtype | None,
        with_lse: bool,
        trains: bool,
        options: Options,
    ) -> tuple[Tensor, Tensor | None, tuple[Tensor | None, ...]]:
        """Returns out, lse and what the backward needs."""
        query_heads = q.shape[HEADS]
        heads = share_heads(query_heads, k.shape[HEADS], self._link.size)
        q, k, v = _wait(
            self._to_heads(q, heads.queries), self._to_heads(k, heads.keys), self._to_heads(v, heads.keys)
        )
        options = options_of_heads(options, heads.queries[self._link.rank], query_heads)
        out, lse, stats, residual = _explicit.forward_and_residual(
            q, k, v, trains, out_dtype=out_dtype, **options
        )
        own_out = self._to_rows(out, heads.queries)
        own_lse = (
            self._to_rows(lse.mT[..., None], heads.queries)()[..., 0].mT.contiguous() if with_lse else None
        )
        return own_out(), own_lse, (q, k, v, out, stats, residual)

    def backward(
        self,
        saved: Sequence[Tensor],
        grad_out: Tensor,
        grad_lse: Tensor | None,
        key_heads: int,
        wanted: Sequence[bool],
        options: Options,
    ) -> tuple[Tensor | None, ...]:
        """The gradients of q, k and v, and this rank's terms of those of the `wanted` learnable options."""
        q, k, v, out, stats, residual = saved
        query_heads = grad_out.shape[HEADS]
        heads = share_heads(query_heads, key_heads, self._link.size)
        own_heads = heads.queries[self._link.rank]
        arrival = self._to_heads(grad_out, heads.queries)
        if grad_lse is not None:
            grad_lse = self._to_heads(grad_lse.mT[..., None], heads.queries)()[..., 0].mT
        option_grads = {
            name: torch.zeros_like(options[name])
            for name, is_wanted in zip(LEARNABLE, wanted, strict=True)
            if is_wanted
        }
        own_parts = {name: take_heads(name, grad, own_heads) for name, grad in option_grads.items()}
        *grad_bias, grad_sinks = map(own_parts.get, (*BIASES, "sinks"))
        ranks_share_keys = sum(map(len, heads.keys)) > key_heads
        grad_q, grad_k, grad_v = _explicit.backward(
            arrival(),
            q,
            k,
            v,
            out,
            stats=stats,
            residual=residual,
            grad_lse=grad_lse,
            grad_dtype=torch.float32 if ranks_share_keys else None,
            grad_bias=grad_bias,
            grad_sinks=grad_sinks,
            **options_of_heads(options, own_heads, query_heads),
        )
        grads = _wait(
            self._to_rows(grad_q.to(q.dtype), heads.queries),
            self._to_rows(grad_k, heads.keys),
            self._to_rows(grad_v, heads.keys),
        )
        return *(grad.to(q.dtype) for grad in grads), *map(option_grads.get, LEARNABLE)

    def _to_heads(self, x: Tensor, heads: Sequence[range]) -> Arrival:
        return self._trade(x, HEADS, heads, ROWS, self.rows)

    def _to_rows(self, x: Tensor, heads: Sequence[range]) -> Arrival:
        return self._trade(x, ROWS, self.rows, HEADS, heads)

    def _trade(
        self, x: Tensor, cut_dim: int, cuts: Sequence[range], join_dim: int, joins: Sequence[range]
    ) -> Arrival:
        pieces = [take(x, cut_dim, part) for part in cuts]
        shapes = [resized(pieces[self._link.rank], join_dim, len(part)) for part in joins]
        arrival = swap(self._link, pieces, shapes)
        return lambda: join(arrival(), join_dim, joins)


def _wait(*arrivals: Arrival) -> list[Tensor]:
    return [arrival() for arrival in arrivals]
