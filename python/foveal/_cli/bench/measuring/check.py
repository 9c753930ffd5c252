"""Checks a contender's results on a few whole heads against plain fp32 attention."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from foveal._cli.bench.workloads.workload import Inputs, Workload

RESULTS = {"fwd": ("out",), "bwd": ("dq", "dk", "dv")}
# Of the error's norm over the result's. Rounding gives about 3e-2 in fp8, 3e-3 in bf16 and 1e-6 in fp32.
TOLERANCE = {torch.float8_e4m3fn: 4e-2, torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
ROWS_AT_A_TIME = 4096
# Some kernels round the probability to 8 bits, and some of those scale by the rounded one.
DROPOUT_RESOLUTION = 1 / 256

Sample = tuple[int, int]  # a sequence and a key head


class WrongResultError(Exception):
    """A contender's results are not those of attention."""


def samples(lengths: Sequence[int], kv_heads: int) -> list[Sample]:
    """The first, the longest and the last sequence, each on one key head and its query heads."""
    return sorted({(0, 0), (lengths.index(max(lengths)), kv_heads // 2), (len(lengths) - 1, kv_heads - 1)})


def check_finite(name: str, result: Tensor) -> None:
    if not result.isfinite().all():
        raise WrongResultError(f"{name} is not finite")


def check_close(name: str, result: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> None:
    """`expected` is in fp32. The tolerance is that of `dtype`, or else of the result's."""
    error, size, tolerance = (result - expected).norm(), expected.norm(), TOLERANCE[dtype or result.dtype]
    if error > tolerance * size:
        raise WrongResultError(
            f"{name} is off by {error / size:.1e} of its norm; the limit is {tolerance:.0e}"
        )


class Reference:
    """With dropout, `dropped_out` has a contender's probabilities after it: [query heads, queries, keys]."""

    def __init__(
        self, workload: Workload, inputs: Inputs, dropped_out: Mapping[Sample, Tensor] | None = None
    ) -> None:
        self._workload = workload
        self._sees, self._add_terms = workload.visibility(), workload.score_terms()
        self._expected = {
            sample: self._plain_attention(inputs, sample, dropped_out[sample] if dropped_out else None)
            for sample in samples(workload.lengths, workload.kv_heads)
        }

    def check(self, phase: str, results: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        """Raises WrongResultError unless `results` are (out,) for "fwd" or (dq, dk, dv) for "bwd".

        Latent values have no dv: their gradient is part of dk.
        """
        names = [name for name in RESULTS[phase] if not (name == "dv" and self._workload.latent)]
        for name, result in zip(names, results, strict=True):
            check_finite(name, result)
            for (sequence, kv_head), expected in self._expected.items():
                part = self._workload.cut(result, sequence, kv_head)
                check_close(f"{name} of sequence {sequence}, key head {kv_head}", part, expected[name], dtype)

    def _plain_attention(
        self, inputs: Inputs, sample: Sample, dropped_out: Tensor | None
    ) -> dict[str, Tensor]:
        workload = self._workload
        q, k, v, grad_out = (workload.cut(x, *sample).float() for x in inputs)
        out, dq, dk, dv = (torch.zeros_like(x) for x in (grad_out, q, k, v))
        queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        heads = torch.arange(len(q), device=q.device) + sample[1] * len(q)
        scale = workload.head_size**-0.5
        for head, first in itertools.product(range(len(q)), range(0, len(queries), ROWS_AT_A_TIME)):
            rows = slice(first, first + ROWS_AT_A_TIME)
            place = heads[head], queries[rows, None], keys
            with torch.enable_grad():
                products = (scale * q[head, rows] @ k[0].T).requires_grad_()
                scores = self._add_terms(products, *place)
            weights = scores.detach().where(self._sees(*place), -torch.inf).softmax(-1)
            used = weights if dropped_out is None else self._drop_like(dropped_out[head, rows], weights)
            out[head, rows] = used @ v[0]
            row_dot = (grad_out[head, rows] * out[head, rows]).sum(-1, keepdim=True)
            grad_scores = used * (grad_out[head, rows] @ v[0].T) - weights * row_dot
            (grad_scores,) = torch.autograd.grad(scores, products, grad_scores)
            dq[head, rows] = scale * (grad_scores @ k[0])
            dk[0] += scale * (grad_scores.T @ q[head, rows])
            dv[0] += used.T @ grad_out[head, rows]
        if workload.latent:
            dk[..., : workload.latent] += dv
        return {"out": out, "dq": dq, "dk": dk, "dv": dv}

    def _drop_like(self, dropped_out: Tensor, weights: Tensor) -> Tensor:
        """`weights` under the mask and the gain that `dropped_out` shows."""
        kept = weights * (dropped_out != 0)
        gain, probability = float(dropped_out.float().sum() / kept.sum()), self._workload.dropout
        if not abs(gain * (1 - probability) - 1) <= DROPOUT_RESOLUTION * gain:
            raise WrongResultError(
                f"kept probabilities are scaled by {gain:.4f}, not 1 / (1 - {probability})"
            )
        return gain * kept
