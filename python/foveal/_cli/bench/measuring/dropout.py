"""Reads a contender's dropout mask from its outputs, so that any generator's results can be checked."""

import math

import torch
from torch import Tensor

from foveal._cli.bench.measuring.check import DROPOUT_RESOLUTION, Sample, WrongResultError, samples
from foveal._cli.bench.measuring.contenders import Attend
from foveal._cli.bench.workloads.workload import Inputs, Workload

SEED = 0


def read_probabilities(
    workload: Workload, inputs: Inputs, attend: Attend, phase: str
) -> dict[Sample, Tensor]:
    """The probabilities after dropout that `attend` uses under `torch.manual_seed(SEED)`.

    Where V is a slice of the identity matrix, the output is that slice of them.
    """
    q, k = (x.detach().requires_grad_(phase == "bwd") for x in (inputs.q, inputs.k))
    positions = torch.cat([torch.arange(length, device=q.device) for length in workload.lengths])
    channels = torch.arange(workload.out_size, device=q.device)
    slices: dict[Sample, list[Tensor]] = {
        sample: [] for sample in samples(workload.lengths, workload.kv_heads)
    }
    for first in range(0, max(workload.lengths), workload.out_size):
        identity = positions.view(*k.shape[:-2], 1, 1) == first + channels
        torch.manual_seed(SEED)
        out = attend(q, k, torch.empty_like(inputs.v).copy_(identity))
        for sample, found in slices.items():
            found.append(workload.cut(out, *sample).clone())
    whole = {
        sample: torch.cat(found, -1)[..., : workload.lengths[sample[0]]] for sample, found in slices.items()
    }
    for probabilities in whole.values():
        _check_rate(workload, probabilities != 0)
    return whole


def _check_rate(workload: Workload, kept: Tensor) -> None:
    positions = torch.arange(kept.shape[-1], device=kept.device)
    visible = workload.visibility()(positions[0], positions[:, None], positions).expand_as(kept)
    pairs, expected = int(visible.sum()), workload.dropout
    rate = int((visible & ~kept).sum()) / pairs
    if abs(rate - expected) > DROPOUT_RESOLUTION + 5 * math.sqrt(expected * (1 - expected) / pairs):
        raise WrongResultError(f"{rate:.4f} of the probabilities are dropped, not {expected}")
