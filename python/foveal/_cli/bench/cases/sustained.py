"""Cases that measure both passes back to back, until the GPU is at its power limit, as in training."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from foveal._cli.bench.cases.case import PHASES, Row
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.measuring.contenders import CONTENDERS, contenders_on
from foveal._cli.bench.measuring.race import UNITS
from foveal._cli.bench.measuring.timing import Call
from foveal._cli.bench.workloads.workload import Workload


@dataclass(frozen=True)
class Sustained:
    """Each contender runs for `seconds` twice, and the second time counts. It needs both passes."""

    workload: Workload
    seconds: float = 0.75

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if set(phases) != set(PHASES):
            return
        workload, by_pass = self.workload, Throughput(self.workload)
        row, checked_call = Row(name, "both", by_pass.unit), by_pass.checked_calls()
        for contender in contenders_on(workload.device, peers):
            with row.attempt(contender):
                for phase in PHASES:
                    checked_call(phase, contender)
                seconds = self._seconds_per_call(self._step(contender))
                row.values[contender] = sum(map(workload.flops, PHASES)) / seconds / UNITS[row.unit]
        yield row

    def _step(self, contender: str) -> Call:
        attend, (*inputs, grad_out) = CONTENDERS[contender](self.workload), self.workload.inputs()
        leaves = [x.requires_grad_() for x in inputs]
        return lambda: torch.autograd.grad(attend(*leaves), leaves, grad_out)

    def _seconds_per_call(self, call: Call) -> float:
        count = 1
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(count):
                call()
            if self.workload.device == "cuda":
                torch.cuda.synchronize()
            each = (time.perf_counter() - start) / count
            count = math.ceil(self.seconds / each)
        return each
