"""What --backend changes."""

import contextlib
from typing import Literal, TypeAlias

import foveal
from foveal._cli.bench.cases.case import Case
from foveal._cli.bench.cases.host import FirstCall
from foveal._cli.bench.cases.ring import RingShares

GpuBackend: TypeAlias = Literal["sm80", "sm90"]


def using(backend: GpuBackend | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if backend is None else foveal.use_backend(backend)


def mismatch(name: str, case: Case, backend: GpuBackend | None) -> str | None:
    """Why the case cannot be measured with this value of --backend; None if it can."""
    if name.startswith("fp32/") and backend == "sm90":
        return f"{name} cannot run on --backend sm90"
    # The choice reaches neither other threads nor other processes.
    if backend and (case.workload.device == "cpu" or isinstance(case, (FirstCall, RingShares))):
        return f"{name} takes no --backend"
    return None
