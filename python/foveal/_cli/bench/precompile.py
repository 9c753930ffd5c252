"""Fills the kernel cache on all cores, so that the GPU does not sit through one compile after another."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from foveal._cli.bench.backend import GpuBackend, using
from foveal._cli.bench.cases.case import Work


def precompile(workloads: Iterable[Work], phases: Sequence[str], backend: GpuBackend | None) -> None:
    """A failure is left for the case itself to meet and report."""
    # One thread takes a family in turn, so that a kernel that its members share is compiled once.
    families: dict[Hashable, list[Work]] = {}
    for workload in workloads:
        families.setdefault(workload.family(), []).append(workload)
    with ThreadPoolExecutor() as pool:
        for family in families.values():
            for phase in phases:
                pool.submit(_compile, family, phase, backend)


def _compile(workloads: Iterable[Work], phase: str, backend: GpuBackend | None) -> None:
    with using(backend):
        for workload in workloads:
            workload.compile_kernels(phase)
