"""What one step of an inference engine computes: causal attention of new tokens to a KV cache."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._attention import _explicit
from foveal._runtime._kernels import Kernel


class StepInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


@dataclass(frozen=True, kw_only=True)
class Step:
    """Queries are packed unless all sequences have equally many. Each is one of its sequence's last keys."""

    queries: tuple[int, ...]  # one count for each sequence
    lengths: tuple[int, ...]  # keys in use; 0 is an empty lane
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    page_size: int | None = None  # None: a padded cache, [B,longest,Hk,D]
    fp8: bool = False
    batch_invariant: bool = False
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def packed(self) -> bool:
        return len(set(self.queries)) > 1

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else self.dtype

    @property
    def query_starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.queries)]

    def query_shape(self) -> tuple[int, ...]:
        rows = (sum(self.queries),) if self.packed else (len(self.queries), self.queries[0])
        return (*rows, self.heads, self.head_size)

    def cache_shape(self) -> tuple[int, ...]:
        if self.page_size is None:
            return len(self.lengths), max(self.lengths), self.kv_heads, self.head_size
        return sum(self._page_counts(self.page_size)), self.page_size, self.kv_heads, self.head_size

    def _page_counts(self, page_size: int) -> list[int]:
        return [-(-length // page_size) for length in self.lengths]

    def _page_table(self, page_size: int) -> Tensor:
        """Each page of the pool once, in a seeded order."""
        counts = torch.tensor(self._page_counts(page_size))
        pages = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
        in_use = torch.arange(int(counts.max())) < counts[:, None]
        return torch.zeros_like(in_use, dtype=torch.int32).masked_scatter(in_use, pages.int()).to(self.device)

    def _scales(self) -> Tensor:
        """[2,Hk], for K and for V. They differ, so that a check sees which one was applied."""
        return torch.linspace(0.02, 0.04, 2 * self.kv_heads, device=self.device).view(2, -1)

    def inputs(self) -> StepInputs:
        """Standard normal once scaled, and the same on every call."""
        generator = torch.Generator(self.device).manual_seed(0)

        def normal(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)

        def cache(scale: Tensor) -> Tensor:
            values = normal(self.cache_shape())
            return values.div_(scale[:, None]).to(self.cache_dtype) if self.fp8 else values

        return StepInputs(normal(self.query_shape()), *map(cache, self._scales()))

    def options(self) -> dict[str, Any]:
        """Keyword arguments of `foveal.attention`."""
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=self.device)
        options: dict[str, Any] = {"causal": True, "seqlens_k": lengths}
        if self.packed:
            options["cu_seqlens_q"] = lengths.new_tensor(self.query_starts)
            options["max_seqlen_q"] = max(self.queries)
        if self.page_size is not None:
            options["page_table"] = self._page_table(self.page_size)
        if self.fp8:
            options["k_scale"], options["v_scale"] = self._scales()
        if self.batch_invariant:
            options["batch_invariant"] = True
        return options

    def cut_queries(self, x: Tensor, sequence: int, kv_head: int) -> Tensor:
        """The [heads, queries, D] part of q or out that belongs to one sequence and one key head."""
        rows = x[slice(*self.query_starts[sequence : sequence + 2])] if self.packed else x[sequence]
        return rows.unflatten(1, (self.kv_heads, -1))[:, kv_head].transpose(0, 1)

    def cut_cache(self, inputs: StepInputs, sequence: int, kv_head: int) -> tuple[Tensor, Tensor]:
        """The real values of the keys and values in use by one sequence and head: fp32, [length, D]."""
        place = sequence if self.page_size is None else self._page_table(self.page_size)[sequence]
        k, v = (
            cache[:, :, kv_head][place].float().view(-1, self.head_size)[: self.lengths[sequence]]
            for cache in (inputs.k, inputs.v)
        )
        k_scale, v_scale = self._scales()[:, kv_head]
        return (k * k_scale, v * v_scale) if self.fp8 else (k, v)

    def bytes_in_use(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.head_size * self.cache_dtype.itemsize

    def flops(self) -> int:
        pairs = sum(
            queries * keys - queries * (queries - 1) // 2
            for queries, keys in zip(self.queries, self.lengths, strict=True)
            if keys
        )
        return 4 * self.head_size * self.heads * pairs

    def family(self) -> "Step":
        return replace(self, queries=(max(self.queries),), lengths=())

    def compile_kernels(self, phase: str) -> list[Kernel]:
        if phase != "fwd":
            return []
        q = torch.empty(self.query_shape(), dtype=self.dtype)
        cache = torch.empty(self.cache_shape(), dtype=self.cache_dtype)
        return _explicit.compile_kernels(q, cache, cache, **replace(self, device="cpu").options())
