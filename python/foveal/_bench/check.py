"""Checks a contender's results on a few whole heads against plain fp32 attention."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal._bench.workload import Inputs, Workload

RESULTS = {"fwd": ("out",), "bwd": ("dq", "dk", "dv")}
# Of the error's norm over the result's. Rounding alone gives about 3e-3 in bf16 and 1e-6 in fp32.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
ROWS_AT_A_TIME = 4096


class WrongResultError(Exception):
    """A contender's results are not those of attention."""


class Reference:
    """The first, the longest and the last sequence, each on one key head and its query heads."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        self._workload = workload
        lengths, heads = workload.lengths, workload.kv_heads
        samples = {(0, 0), (lengths.index(max(lengths)), heads // 2), (len(lengths) - 1, heads - 1)}
        self._expected = {
            sample: _plain_attention(workload, *(self._cut(x, *sample).float() for x in inputs))
            for sample in sorted(samples)
        }

    def check(self, phase: str, results: Sequence[Tensor]) -> None:
        """Raises WrongResultError unless `results` are (out,) for "fwd" or (dq, dk, dv) for "bwd"."""
        tolerance = TOLERANCE[self._workload.dtype]
        for name, result in zip(RESULTS[phase], results, strict=True):
            if not result.isfinite().all():
                raise WrongResultError(f"{name} is not finite")
            for (sequence, kv_head), expected in self._expected.items():
                difference = self._cut(result, sequence, kv_head) - expected[name]
                error = float(difference.norm() / expected[name].norm())
                if error > tolerance:
                    raise WrongResultError(
                        f"{name} of sequence {sequence}, key head {kv_head} is off by {error:.1e} of its "
                        f"norm; the limit is {tolerance:.0e}"
                    )

    def _cut(self, x: Tensor, sequence: int, kv_head: int) -> Tensor:
        """The [heads, rows, D] part of x that belongs to one sequence and one key head."""
        workload = self._workload
        rows = x[slice(*workload.starts[sequence : sequence + 2])] if workload.packed else x[sequence]
        return rows.detach().unflatten(1, (workload.kv_heads, -1))[:, kv_head].transpose(0, 1)


def _plain_attention(
    workload: Workload, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor
) -> dict[str, Tensor]:
    out, dq, dk, dv = (torch.zeros_like(x) for x in (q, q, k, v))
    positions = torch.arange(q.shape[1], device=q.device)
    scale = workload.head_size**-0.5
    for head, first in itertools.product(range(len(q)), range(0, len(positions), ROWS_AT_A_TIME)):
        rows = slice(first, first + ROWS_AT_A_TIME)
        visible = workload.sees(positions[rows, None], positions)
        weights = (scale * q[head, rows] @ k[0].T).where(visible, -torch.inf).softmax(-1)
        out[head, rows] = weights @ v[0]
        row_dot = (grad_out[head, rows] * out[head, rows]).sum(-1, keepdim=True)
        grad_scores = weights * (grad_out[head, rows] @ v[0].T - row_dot)
        dq[head, rows] = scale * (grad_scores @ k[0])
        dk[0] += scale * (grad_scores.T @ q[head, rows])
        dv[0] += weights.T @ grad_out[head, rows]
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}
