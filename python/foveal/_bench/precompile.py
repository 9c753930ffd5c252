"""Fills the kernel cache on all cores, so that the GPU does not sit through one compile after another."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from foveal import _explicit
from foveal._bench.workload import Workload


def precompile(workloads: Iterable[Workload], phases: Sequence[str]) -> None:
    """A failure is left for the case itself to meet and report."""
    # Workloads that differ only in size mostly share their kernels, so one thread takes them in turn.
    families: dict[Workload, list[Workload]] = {}
    for workload in workloads:
        families.setdefault(replace(workload, lengths=(), heads=0, kv_heads=0), []).append(workload)
    with ThreadPoolExecutor() as pool:
        for family in families.values():
            for phase in phases:
                pool.submit(_compile, family, phase)


def _compile(workloads: Iterable[Workload], phase: str) -> None:
    for workload in workloads:
        compile_pass(workload, phase)


def compile_pass(workload: Workload, phase: str) -> list[_explicit.Kernel]:
    q, kv = (
        torch.empty(workload.shape(n), dtype=workload.dtype) for n in (workload.heads, workload.kv_heads)
    )
    return _explicit.compile_kernels(q, kv, kv, backward=phase == "bwd", **workload.planning_options())
