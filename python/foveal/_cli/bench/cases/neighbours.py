"""Cases that time a call beside a neighbour: a similar call that should take about as long."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.serving import Serving
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.measuring.contenders import OURS, PEERS
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call, crowded
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.workload import Workload
from foveal._runtime._kernels import Kernel

NEIGHBOUR = "neighbour"


def case_of(workload: Step | Workload) -> Serving | Throughput:
    """The kind of case that can check this workload's results."""
    return Serving(workload) if isinstance(workload, Step) else Throughput(workload)


@dataclass(frozen=True)
class Side:
    case: Throughput | Serving
    contender: str = OURS
    held_sms: int = 0  # by other streams


@dataclass(frozen=True)
class Neighbours:
    """In µs, so a row's ratio is how many times as long the first call takes. Peers asked for do not run."""

    ours: Side
    neighbour: Side
    per_byte: bool = False  # scales the neighbour's time to the bytes that the first call moves

    @property
    def workload(self) -> "Neighbours":
        return self

    @property
    def device(self) -> str:
        return self.ours.case.workload.device

    def family(self) -> Hashable:
        return self.ours.case.workload.family()

    def compile_kernels(self, phase: str) -> list[Kernel]:
        sides = [side for side in (self.ours, self.neighbour) if side.contender == OURS]
        return [kernel for side in sides for kernel in side.case.workload.compile_kernels(phase)]

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if not (phases := [phase for phase in phases if phase in self.ours.case.phases]):
            return
        sides = {OURS: self.ours, NEIGHBOUR: self.neighbour}
        calls_of = {column: side.case.checked_calls() for column, side in sides.items()}

        def checked_call(phase: str, column: str) -> Call:
            side = sides[column]
            call = calls_of[column](phase, side.contender)
            return crowded(call, side.held_sms) if side.held_sms else call

        for phase in phases:
            row = race(Row(name, phase, "µs"), self.device, sides, functools.partial(checked_call, phase), 0)
            if NEIGHBOUR in row.failures and self.neighbour.contender not in PEERS:
                row.failures[OURS] = f"in the neighbour: {row.failures[NEIGHBOUR]}"
            if self.per_byte and NEIGHBOUR in row.values:
                ours, theirs = (side.case.workload.bytes_moved(phase) for side in sides.values())
                row.values[NEIGHBOUR] *= ours / theirs
            yield row
