"""Cases that measure the GPU memory that a pass needs beyond its inputs and results."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.measuring.contenders import CONTENDERS, bind, contenders_on
from foveal._cli.bench.workloads.workload import Workload


@dataclass(frozen=True)
class PeakMemory:
    workload: Workload

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        workload, inputs = self.workload, self.workload.inputs()
        contenders = contenders_on(workload.device, peers)
        return peak_rows(name, phases, contenders, lambda each: (CONTENDERS[each](workload), inputs))


def peak_rows(
    name: str,
    phases: Sequence[str],
    contenders: Sequence[str],
    prepare: Callable[[str], tuple[Callable[..., torch.Tensor], Sequence[torch.Tensor]]],
) -> Iterator[Row]:
    """`prepare` gives a contender's function and inputs, as `bind` takes them."""
    for phase in phases:
        row = Row(name, phase, "MiB")
        for contender in contenders:
            with row.attempt(contender):
                attend, (*arguments, grad_out) = prepare(contender)
                # What the forward saves for the backward counts.
                inputs = [*(x.detach().requires_grad_() for x in arguments), grad_out]
                row.values[contender] = _extra_bytes(bind(attend, inputs, phase)) / 2**20
        yield row


def _extra_bytes(call: Callable[[], Sequence[torch.Tensor]]) -> int:
    gc.collect()  # or garbage from an earlier case, collected during the call, would hide the peak
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = call()
    torch.cuda.synchronize()
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before - sum(result.nbytes for result in results)
