"""Cases that measure arithmetic throughput."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from foveal._cli.bench.cases.case import PHASES, CheckedCalls, Row
from foveal._cli.bench.measuring.check import Reference
from foveal._cli.bench.measuring.contenders import CONTENDERS, bind, contenders_on
from foveal._cli.bench.measuring.dropout import SEED, read_probabilities
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call
from foveal._cli.bench.workloads.workload import Workload


@dataclass(frozen=True)
class Throughput:
    workload: Workload
    phases: ClassVar[Sequence[str]] = PHASES

    @property
    def unit(self) -> str:
        return "TFLOP/s" if self.workload.device == "cuda" else "GFLOP/s"

    def checked_calls(self) -> CheckedCalls:
        workload, inputs = self.workload, self.workload.inputs()
        shared_reference = None if workload.dropout else Reference(workload, inputs)

        def checked_call(phase: str, contender: str) -> Call:
            attend = CONTENDERS[contender](workload)
            reference = shared_reference or Reference(
                workload, inputs, read_probabilities(workload, inputs, attend, phase)
            )
            torch.manual_seed(SEED)
            if latent := workload.latent:  # sliced in the call, so that adding up k's two gradients counts
                arguments = inputs.q, inputs.k, inputs.grad_out
                call = bind(lambda q, k: attend(q, k, k[..., :latent]), arguments, phase)
            else:
                call = bind(attend, inputs, phase)
            reference.check(phase, call())
            return call

        return checked_call

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        workload, checked_call = self.workload, self.checked_calls()
        contenders = contenders_on(workload.device, peers)
        for phase in phases:
            row, calls = Row(name, phase, self.unit), functools.partial(checked_call, phase)
            with _deterministic_peers() if workload.deterministic else contextlib.nullcontext():
                race(row, workload.device, contenders, calls, workload.flops(phase))
            yield row


@contextlib.contextmanager
def _deterministic_peers() -> Iterator[None]:
    """PyTorch's kernels obey only the global switch, whose filling of new tensors would be timed too."""
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills
