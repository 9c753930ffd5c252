"""Cases that measure what a call costs the host: when warm, and the first time in a process."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

import foveal
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.serving import checker
from foveal._cli.bench.measuring.check import Reference
from foveal._cli.bench.measuring.contenders import OURS, Attend, bind
from foveal._cli.bench.measuring.timing import Call, host_seconds, time_interleaved
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.workload import Inputs, Workload


@dataclass(frozen=True)
class WarmCall:
    """An eager call as a user would write it; SDPA picks its own kernel and gets its own layout."""

    workload: Workload
    requires_grad: bool

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        inputs, causal = self.workload.inputs(), self.workload.causal
        reference = Reference(self.workload, inputs)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        contenders: dict[str, tuple[Attend, int]] = {  # with the axis on which each takes the rows
            OURS: (lambda q, k, v: foveal.attention(q, k, v, causal=causal), 1),
            "sdpa": (lambda q, k, v: sdpa(q, k, v, is_causal=causal), 2),
        }
        if (variant := self.workload.variant) is not None:
            options = variant.options(self.workload.score_shape())
            contenders = {OURS: (functools.partial(foveal.attention, causal=causal, **options), 1)}
        for phase in phases:
            if phase == "bwd" and not self.requires_grad:
                continue
            row, calls = Row(name, phase, "us"), {}
            for contender, (attend, rows) in contenders.items():
                if contender == OURS or contender in peers:
                    q, k, v, grad_out = (x.transpose(1, rows).detach() for x in inputs)
                    q, k, v = (x.requires_grad_(self.requires_grad) for x in (q, k, v))
                    with row.attempt(contender):
                        call = bind(attend, Inputs(q, k, v, grad_out), phase)
                        reference.check(phase, [x.transpose(1, rows) for x in call()])
                        calls[contender] = call
            row.values = {
                who: seconds * 1e6 for who, seconds in time_interleaved(calls, host_seconds).items()
            }
            yield row


@dataclass(frozen=True)
class LayerStep:
    """One layer of an engine in eager mode: it appends by slots, and attends into its own buffer."""

    workload: Step  # paged, with one packed query for each sequence

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if "fwd" not in phases:
            return
        row = Row(name, "fwd", "us")
        with row.attempt(OURS), torch.inference_mode():
            row.values[OURS] = time_interleaved({OURS: self.checked_call()}, host_seconds)[OURS] * 1e6
        yield row

    def checked_call(self) -> Call:
        inputs, options = self.workload.inputs(), self.workload.options()
        q, k_cache, v_cache = inputs
        page_size, last = k_cache.shape[1], options["seqlens_k"].long() - 1
        pages, rows = options["page_table"].gather(1, last[:, None] // page_size)[:, 0], last % page_size
        k, v, slots, out = k_cache[pages, rows], v_cache[pages, rows], pages * page_size + rows, q.clone()
        check = checker(self.workload, inputs)
        # The check passes only if the call puts the last tokens back.
        k_cache[pages, rows] = v_cache[pages, rows] = torch.nan

        def call() -> None:
            foveal.append_kv(k_cache, v_cache, k, v, slots=slots)
            foveal.attention(q, k_cache, v_cache, out=out, **options)

        call()
        check(out)
        return call


@dataclass(frozen=True)
class FirstCall:
    """The first call in a new process, until its results are ready. Imports are not counted."""

    workload: Workload
    from_disk: bool

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        for phase in phases:
            row = Row(name, "fwd" if phase == "fwd" else "fwd+bwd", "ms")
            with row.attempt(OURS):
                compiling, loading = _first_calls(self.workload)
                row.values[OURS] = (loading if self.from_disk else compiling)[phase] * 1e3
            yield row


@functools.cache
def _first_calls(workload: Workload) -> list[dict[str, float]]:
    """Times from two processes in turn: the first fills an empty kernel cache and the second reads it."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(_time_first_call, workload, cache).result())
    return seconds


def _time_first_call(workload: Workload, cache: str) -> dict[str, float]:
    os.environ["FOVEAL_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own, which would hide the compile
    attend = functools.partial(foveal.attention, **workload.options())
    inputs = workload.inputs()
    leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    torch.autograd.grad(2 * leaves[0], leaves[0], inputs.grad_out)  # starts PyTorch's autograd engine

    def finished() -> float:
        torch.get_device_module(workload.device).synchronize()
        return time.perf_counter()

    start = finished()
    out = attend(*leaves)
    after_forward = finished()
    grads = torch.autograd.grad(out, leaves, inputs.grad_out)
    after_backward = finished()
    reference = Reference(workload, inputs)
    reference.check("fwd", [out])
    reference.check("bwd", grads)
    return {"fwd": after_forward - start, "bwd": after_backward - start}
