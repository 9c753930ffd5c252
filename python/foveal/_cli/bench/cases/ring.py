"""Cases that time each rank's share of ring attention on one device, beside the single call."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._attention import _explicit
from foveal._attention._options import LEARNABLE
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.measuring.check import RESULTS, check_close, check_finite
from foveal._cli.bench.measuring.contenders import OURS, bind
from foveal._cli.bench.measuring.timing import Call, wall_seconds
from foveal._cli.bench.workloads.workload import Inputs, Workload
from foveal._runtime._kernels import Kernel
from foveal.distributed._link import Link
from foveal.distributed._local_links import EchoLink, on_threads
from foveal.distributed._parts import ROWS, take
from foveal.distributed._ring import Ring

# A round of both passes takes most of a second.
ROUNDS = 2


@dataclass(frozen=True)
class Split:
    """One sequence, causal or not, whose length is a multiple of `ranks`."""

    whole: Workload
    ranks: int

    @property
    def device(self) -> str:
        return self.whole.device

    def family(self) -> "Split":
        return self

    def compile_kernels(self, phase: str) -> list[Kernel]:
        """Those of the single call, and those of a step, whose results are float32."""
        whole = self.whole
        step = replace(whole, lengths=(whole.lengths[0] // self.ranks,))
        q, kv, *_ = (torch.empty(shape, dtype=step.dtype) for shape in step.shapes())
        wide: dict[str, Any] = {"out_dtype" if phase == "fwd" else "grad_dtype": torch.float32}
        with ThreadPoolExecutor() as pool:
            single = pool.submit(whole.compile_kernels, phase)
            steps = _explicit.compile_kernels(q, kv, kv, backward=phase == "bwd", causal=step.causal, **wide)
            return single.result() + steps

    def bind_share(self, link: Link, inputs: Inputs, phase: str) -> Callable[[], Sequence[Tensor | None]]:
        """Like `bind`, for one rank."""
        ring, options = Ring(link, self.whole.lengths[0]), {"causal": self.whole.causal}
        q, k, v, grad_out = (take(x.detach(), ROWS, ring.rows[link.rank]).contiguous() for x in inputs)
        forward = functools.partial(ring.forward, q, k, v, None, False, phase == "bwd", options)
        if phase == "fwd":
            return lambda: forward()[:1]
        saved = forward()[2]
        wanted = [False] * len(LEARNABLE)
        return lambda: ring.backward(saved, grad_out, None, self.whole.kv_heads, wanted, options)[:3]


@dataclass(frozen=True)
class RingShares:
    workload: Split

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        inputs = self.workload.whole.inputs()
        for phase in phases:
            failure, rows = Row(name, phase, "ms"), []
            with failure.attempt(OURS):
                rows = self._rows(name, phase, inputs)
            yield from rows or [failure]

    def _rows(self, name: str, phase: str, inputs: Inputs) -> list[Row]:
        split = self.workload
        single = bind(functools.partial(foveal.attention, causal=split.whole.causal), inputs, phase)
        self._check(phase, inputs, single())

        links = [EchoLink(rank, split.ranks) for rank in range(split.ranks)]
        calls = [single, *(split.bind_share(link, inputs, phase) for link in links)]
        sent_before = links[0].bytes_sent
        rounds = [[self._milliseconds(call) for call in calls] for _ in range(ROUNDS)]
        whole, *shares = map(statistics.mean, zip(*rounds, strict=True))
        times = {f"rank{rank}": share for rank, share in enumerate(shares)}
        times |= {"slowest": max(shares), "sum": sum(shares), "single": whole}
        sent = (links[0].bytes_sent - sent_before) / ROUNDS / 2**20
        rows = [Row(f"{name}:{part}", phase, "ms", {OURS: time}) for part, time in times.items()]
        return [*rows, Row(f"{name}:sent", phase, "MiB", {OURS: sent})]

    def _check(self, phase: str, inputs: Inputs, expected: Sequence[Tensor]) -> None:
        """Runs all ranks side by side, with their real blocks, and compares them with the single call."""
        split = self.workload
        results = on_threads(split.ranks, lambda link: split.bind_share(link, inputs, phase)())
        for rank, shares in enumerate(results):
            for result, share, whole in zip(RESULTS[phase], shares, expected, strict=True):
                assert share is not None
                check_finite(f"{result} of rank {rank}", share)
                check_close(f"{result} of rank {rank}", share, whole[:, rank :: split.ranks].float())

    def _milliseconds(self, call: Call) -> float:
        """By the wall clock: a share is many launches, and the host's part in them counts."""
        synchronise = torch.get_device_module(self.workload.device).synchronize
        synchronise()
        return 1e3 * wall_seconds(lambda: (call(), synchronise()))
