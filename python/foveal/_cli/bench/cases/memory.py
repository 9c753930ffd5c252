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
        workload = self.workload
        contenders = contenders_on(workload.device, peers)
        return peak_rows(name, phases, contenders, lambda each: CONTENDERS[each](workload), workload.inputs())


def peak_rows(
    name: str,
    phases: Sequence[str],
    contenders: Sequence[str],
    attend_of: Callable[[str], Callable[..., torch.Tensor]],
    inputs: Sequence[torch.Tensor],
) -> Iterator[Row]:
    """`inputs` are as `bind` takes them."""
    for x in inputs[:-1]:
        x.requires_grad_()  # what the forward saves for the backward counts
    for phase in phases:
        row = Row(name, phase, "MiB")
        for contender in contenders:
            with row.attempt(contender):
                row.values[contender] = _extra_bytes(bind(attend_of(contender), inputs, phase)) / 2**20
        yield row


def _extra_bytes(call: Callable[[], Sequence[torch.Tensor]]) -> int:
    gc.collect()  # or garbage from an earlier case, collected during the call, would hide the peak
    torch.cuda.reset_peak_memory_stats()
    before: int = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = call()
    torch.cuda.synchronize()
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return peak - before - sum(result.nbytes for result in results)
