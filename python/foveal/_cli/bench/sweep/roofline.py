"""Cases that time a call beside the least time that a Hopper GPU needs for it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.neighbours import case_of
from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.measuring.race import UNITS, race
from foveal._cli.bench.measuring.timing import time_interleaved
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.workload import Workload

ROOFLINE = "roofline"

FLOPS_PER_SECOND = 700e12
# 132 SMs, each with 16 special functions a cycle, at 1.85 GHz.
EXPONENTIALS_PER_SECOND = 3.9e12
LAUNCH_SECONDS = 8e-6
COPY_BYTES = 1 << 30


@functools.cache
def copy_rate() -> float:
    """Bytes a second, those read and those written together."""
    source, target = torch.zeros(2, COPY_BYTES, dtype=torch.uint8, device="cuda")
    return 2 * COPY_BYTES / time_interleaved({"copy": lambda: target.copy_(source)})["copy"]


def roofline_seconds(call: Step | Workload, phase: str, bytes_per_second: float) -> float:
    """The units work side by side, so the busiest sets the time. Each pass has an exponential for a score."""
    return LAUNCH_SECONDS + max(
        call.flops(phase) / FLOPS_PER_SECOND,
        call.scores() / EXPONENTIALS_PER_SECOND,
        call.bytes_moved(phase) / bytes_per_second,
    )


@dataclass(frozen=True)
class Roofline:
    workload: Step | Workload

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        call, case = self.workload, case_of(self.workload)
        if not (phases := [phase for phase in phases if phase in case.phases]):
            return
        checked_call = case.checked_calls()
        for phase in phases:
            row = race(Row(name, phase, "µs"), call.device, [OURS], functools.partial(checked_call, phase), 0)
            row.values[ROOFLINE] = roofline_seconds(call, phase, copy_rate()) / UNITS[row.unit]
            yield row
