"""What a benchmarked call computes: its shapes, its mask and the arithmetic that they stand for."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._attention import _explicit
from foveal._cli.bench.workloads.patterns import Pattern
from foveal._cli.bench.workloads.top_k import TopK, named_in
from foveal._cli.bench.workloads.variants import Scores, Variant
from foveal._runtime._kernels import Kernel
from foveal.masks import from_flashmask

# How many of each pass's products have the head size of Q and K, and how many that of V.
PRODUCTS = {"fwd": (1, 1), "bwd": (3, 2)}


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    grad_out: Tensor


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Attention over [B,S,H,D] tensors, or over [total,H,D] tensors if packed."""

    lengths: tuple[int, ...]  # one for each sequence; all equal unless packed
    heads: int
    kv_heads: int
    head_size: int
    value_size: int | None = None  # if not the head size
    latent: int | None = None  # the values are this many leading channels of the keys
    key_length: int | None = None  # of cross-attention, which takes none of the features below
    packed: bool = False
    hint: int | None = None  # a `max_seqlen_q` other than the true one; 0 to give no hints
    causal: bool = False
    window: int | None = None  # keys that a causal query sees, its own included
    mask: Pattern | None = None  # in place of packed, causal and window
    top_k: TopK | None = None  # in place of causal, window and mask; if packed, it must be causal
    alibi: bool = False
    variant: Variant | None = None  # not if packed
    dropout: float = 0.0
    deterministic: bool = False
    peaked: bool = False  # scores like a trained model's; not if packed
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.lengths)]

    def cu_seqlens(self) -> Tensor:
        return torch.tensor(self.starts, dtype=torch.int32, device=self.device)

    @property
    def out_size(self) -> int:
        return self.latent or self.value_size or self.head_size

    def shapes(self) -> list[tuple[int, ...]]:
        """Of q, k, v and the output."""
        queries = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        keys = (len(self.lengths), self.key_length) if self.key_length else queries
        return [
            (*queries, self.heads, self.head_size),
            (*keys, self.kv_heads, self.head_size),
            (*keys, self.kv_heads, self.out_size),
            (*queries, self.heads, self.out_size),
        ]

    def cut(self, x: Tensor, sequence: int, kv_head: int) -> Tensor:
        """The [heads, rows, D] part of x that belongs to one sequence and one key head."""
        rows = x[slice(*self.starts[sequence : sequence + 2])] if self.packed else x[sequence]
        return rows.detach().unflatten(1, (self.kv_heads, -1))[:, kv_head].transpose(0, 1)

    def inputs(self) -> Inputs:
        """Standard normal unless `peaked`, and the same on every call."""
        generator = torch.Generator(self.device).manual_seed(0)
        inputs = Inputs._make(
            torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)
            for shape in self.shapes()
        )
        if self.peaked:
            # Scores spread four times as far, and the first channel adds 16 to the first key's.
            inputs.q.mul_(4)[..., 0] = inputs.k[:, 0, :, 0] = math.sqrt(16 * math.sqrt(self.head_size))
            inputs.k[:, 1:, :, 0] = 0
        return inputs._replace(v=inputs.k[..., : self.latent]) if self.latent else inputs

    def _lists(self, top_k: TopK) -> Tensor:
        """[position, count]. Queries at the same position of their sequences name the same positions."""
        return top_k.lists(max(self.lengths), max(self.lengths), self.device)

    def _lists_shape(self) -> tuple[int, ...]:
        return *self.shapes()[0][:-2], 1, self.top_k.count if self.top_k else 0

    def slopes(self) -> Tensor:
        """ALiBi's usual geometric series."""
        return torch.exp2(torch.arange(1, self.heads + 1, device=self.device) * (-8 / self.heads))

    def score_shape(self) -> Scores:
        return Scores(self.heads, max(self.lengths), self.dtype, self.device)

    def options(self, device: str | None = None) -> dict[str, Any]:
        """Keyword arguments of `foveal.attention`, with tensors on `device` or else on the workload's own."""
        if device is not None:
            return replace(self, device=device).options()
        options: dict[str, Any] = {"causal": self.causal, "deterministic": self.deterministic}
        if self.window is not None:
            options["window"] = (self.window - 1, 0)
        if self.packed:
            options["cu_seqlens_q"] = options["cu_seqlens_k"] = self.cu_seqlens()
            options["max_seqlen_q"] = max_seqlen(self.lengths, self.hint)
            options["max_seqlen_k"] = options["max_seqlen_q"] and max(self.lengths)
        if self.mask is not None:
            indices = self.mask.flashmask_indices(self.lengths[0], self.device)
            options["column_mask"] = from_flashmask(indices, causal=self.mask.causal)
        if self.top_k is not None:
            lists = self._lists(self.top_k)
            options["key_indices"] = torch.cat([lists[:n] for n in self.lengths]).view(self._lists_shape())
        if self.alibi:
            options["alibi_slopes"] = self.slopes()
        if self.variant is not None:
            options |= self.variant.options(self.score_shape())
        if self.dropout:
            options["dropout_p"] = self.dropout
        return options

    def family(self) -> "Workload":
        return replace(self, lengths=(), key_length=None, heads=0, kv_heads=0)

    def compile_kernels(self, phase: str) -> list[Kernel]:
        """No tensor's values are read, so the large ones are left empty."""
        q, k, v, _ = (torch.empty(shape, dtype=self.dtype) for shape in self.shapes())
        if self.latent:
            v = k[..., : self.latent]
        options = replace(self, variant=None, top_k=None).options("cpu")
        if self.top_k is not None:
            options["key_indices"] = torch.empty(self._lists_shape(), dtype=torch.int32)
        if self.variant is not None:
            options |= self.variant.options(self.score_shape()._replace(device="cpu", planned=True))
        if self.dropout:
            options["rng_state"] = torch.zeros(2, dtype=torch.int64)
        return _explicit.compile_kernels(q, k, v, backward=phase == "bwd", **options)

    def visibility(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """A function (head, query, key) that says whether a query sees a key of its own sequence."""
        sees, mask_mod = (
            self._visibility_in_all_heads(),
            None if self.variant is None else self.variant.mask_mod(self.score_shape()),
        )
        if mask_mod is None:
            return lambda _, query, key: sees(query, key)
        return lambda head, query, key: sees(query, key) & mask_mod(0, head, query, key)

    def _visibility_in_all_heads(self) -> Callable[[Tensor, Tensor], Tensor]:
        if self.mask is not None:
            first, end = (row.clone() for row in self.mask.bounds(self.lengths[0], self.device))
            if self.mask.causal:
                return lambda query, key: (key <= query) & (query < end[key])
            return lambda query, key: (first[key] <= query) & (query < end[key])
        if self.top_k is not None:  # for a column of queries and a row of all the keys
            lists = self._lists(self.top_k)
            return lambda query, key: named_in(lists[query[:, 0]], len(key))
        if (window := self.window) is not None:
            return lambda query, key: (key <= query) & (key > query - window)
        return (lambda query, key: key <= query) if self.causal else (lambda _, key: key >= 0)

    def score_terms(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """A function (scaled scores, head, query, key) that applies ALiBi and the variant."""
        slopes = self.slopes() if self.alibi else None
        score_mod = None if self.variant is None else self.variant.score_mod(self.score_shape())

        def add(scores: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            if slopes is not None:
                scores = scores - slopes[head] * (query - key).abs()
            return scores if score_mod is None else score_mod(scores, 0, head, query, key)

        return add

    def flops(self, phase: str) -> float:
        over_keys, over_values = PRODUCTS[phase]
        channels = over_keys * self.head_size + over_values * self.out_size
        return 2 * channels * self.scores()

    def scores(self) -> float:
        """How many are visible."""
        return self.heads * sum(map(self._visible_pairs, self.lengths))

    def bytes_moved(self, phase: str) -> int:
        """q, k, v, the output and any lists of keys once each, and in the backward the gradients too."""
        q, k, v, out = map(math.prod, self.shapes())
        tensors = (q + k + (0 if self.latent else v) + out) * self.dtype.itemsize
        return tensors * (1 if phase == "fwd" else 2) + math.prod(self._lists_shape()) * torch.int32.itemsize

    def _visible_pairs(self, length: int) -> float:
        if self.variant is not None and (pairs := self.variant.visible_pairs(length)) is not None:
            return pairs
        if self.mask is not None:
            return sum(map(len, self.mask.viewers(length)))
        if self.top_k is not None:
            return self.top_k.pairs(length, length)
        if not self.causal:
            return length * (self.key_length or length)
        if self.window is None and not self.packed:
            return length**2 / 2  # the convention of published figures, which leaves out half the diagonal
        return causal_pairs(length, self.window)


def dense(batch: int, length: int, heads: int, kv_heads: int, head_size: int, *, causal: bool) -> Workload:
    lengths = (length,) * batch
    return Workload(lengths=lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, causal=causal)


def causal_pairs(length: int, window: int | None) -> int:
    keys = min(window or length, length)
    return keys * length - keys * (keys - 1) // 2


def max_seqlen(lengths: Sequence[int], hint: int | None) -> int | None:
    return max(lengths) if hint is None else hint or None


def ragged_lengths(total: int, mean: float, shortest: int = 16) -> tuple[int, ...]:
    """Lengths of `shortest` plus an exponential variable, in a seeded order, that sum to `total`.

    The sample is stratified. Among so few plain draws, luck would move the mean by a tenth or more.
    """
    count = round(total / (shortest + mean))
    quantiles = [-math.log((index + 0.5) / count) for index in range(count)]
    scale = (total - count * shortest) / sum(quantiles)
    lengths = [shortest + int(scale * quantile) for quantile in quantiles]
    lengths[0] += total - sum(lengths)
    random.Random(0).shuffle(lengths)
    return tuple(lengths)
