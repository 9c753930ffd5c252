"""Cases that measure Evoformer attention: rows with a key bias each, which share a learned pair bias."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

import foveal
from foveal._attention import _explicit
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.memory import peak_rows
from foveal._cli.bench.measuring.check import check_close, check_finite
from foveal._cli.bench.measuring.contenders import CUEQUIVARIANCE, OURS, bind, peer_function
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call
from foveal._cli.bench.workloads.workload import PRODUCTS
from foveal._runtime._kernels import Kernel

MASKED_SHARE = 0.1
MASKED = -1e9
RESULTS = {"fwd": ("out",), "bwd": ("dq", "dk", "dv", "dpair")}
# Every row adds to the pair bias's gradient, so few queries keep its check small.
CHECKED_QUERIES = 8


class RowInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor
    grad_out: Tensor


@dataclass(frozen=True)
class Rows:
    """Self-attention over [1,N,L,H,D] tensors."""

    rows: int
    length: int
    heads: int = 4
    head_size: int = 32
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def _empty_inputs(self) -> RowInputs:
        shape = (1, self.rows, self.length, self.heads, self.head_size)
        shapes = (shape, shape, shape, (1, 1, self.heads, self.length, self.length), shape)
        return RowInputs._make(torch.empty(each, dtype=self.dtype, device=self.device) for each in shapes)

    def inputs(self) -> RowInputs:
        """Standard normal, and the same on every call."""
        generator = torch.Generator(self.device).manual_seed(0)
        return RowInputs._make(x.normal_(generator=generator) for x in self._empty_inputs())

    def key_bias(self) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(1)
        draws = torch.rand(1, self.rows, 1, 1, self.length, generator=generator, device=self.device)
        return torch.where(draws < MASKED_SHARE, MASKED, 0).to(self.dtype)

    def flops(self, phase: str) -> float:
        return 2 * sum(PRODUCTS[phase]) * self.head_size * self.heads * self.rows * self.length**2

    def family(self) -> "Rows":
        return replace(self, rows=0, length=0, heads=0)

    def compile_kernels(self, phase: str) -> list[Kernel]:
        on_host = replace(self, device="cpu")
        q, k, v, pair_bias, _ = on_host._empty_inputs()
        biases = on_host.key_bias(), pair_bias.requires_grad_()
        return _explicit.compile_kernels(q, k, v, backward=phase == "bwd", bias=biases, two_batch_axes=True)


def _foveal(key_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, pair_bias: Tensor) -> Tensor:
    return foveal.evoformer_attention(q, k, v, (key_bias, pair_bias))


def _plain(key_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, pair_bias: Tensor) -> Tensor:
    scores = torch.einsum("bnihd,bnjhd->bnhij", q * q.shape[-1] ** -0.5, k) + key_bias + pair_bias
    return torch.einsum("bnhij,bnjhd->bnihd", scores.softmax(-1), v)


CONTENDERS: dict[str, Callable[..., Tensor]] = {OURS: _foveal, "plain": _plain}


def _contenders(peers: Sequence[str]) -> list[str]:
    return [OURS, *(peer for peer in peers if peer in (*CONTENDERS, CUEQUIVARIANCE))]


def _cuequivariance(key_bias: Tensor, inputs: RowInputs) -> tuple[Callable[..., Tensor], RowInputs]:
    """It would copy anything but contiguous [B,N,H,L,D] tensors, a bool mask and an fp32 pair bias."""
    triangle_attention, kept = peer_function("cuequivariance_torch", "triangle_attention"), key_bias == 0

    def attend(q: Tensor, k: Tensor, v: Tensor, pair_bias: Tensor) -> Tensor:
        out: Tensor = triangle_attention(*(x.transpose(2, 3) for x in (q, k, v)), pair_bias, kept)
        return out.transpose(2, 3)

    *qkv, pair_bias, grad_out = inputs
    q, k, v, grad_out = (x.transpose(2, 3).contiguous().transpose(2, 3) for x in (*qkv, grad_out))
    return attend, RowInputs(q, k, v, pair_bias.float(), grad_out)


def _prepare(key_bias: Tensor, inputs: RowInputs, contender: str) -> tuple[Callable[..., Tensor], RowInputs]:
    """The contender's function, and the inputs with the strides and dtypes that suit it."""
    if contender == CUEQUIVARIANCE:
        return _cuequivariance(key_bias, inputs)
    return functools.partial(CONTENDERS[contender], key_bias), inputs


class Reference:
    """Plain fp32 attention on one head of the first and the last row, and on a few queries of all rows."""

    def __init__(self, inputs: RowInputs, key_bias: Tensor, phase: str) -> None:
        self._names, self._dtype = RESULTS[phase], inputs.q.dtype
        self._expected: list[tuple[str, tuple[slice, ...], Tensor]] = []
        whole, first, last = slice(None), slice(1), slice(-1, None)
        samples = [(first, whole, first), (last, whole, last)]
        if phase == "bwd":
            samples.append((whole, slice(-CHECKED_QUERIES, None), last))
        for rows, queries, head in samples:
            by_query, by_key = (whole, rows, queries, head), (whole, rows, whole, head)
            by_pair = (whole, whole, head, queries)
            places = (by_query, by_key, by_key, by_pair, by_query)
            part = [x[place].float() for x, place in zip(inputs, places, strict=True)]
            results = bind(functools.partial(_plain, key_bias[:, rows].float()), part, phase)()
            # A slice holds every term of the pair bias's gradient or of the other results, never of both.
            self._expected += [
                (name, place, result)
                for name, place, result in zip(self._names, places, results, strict=False)
                if (name == "dpair") == (rows == whole)
            ]

    def check(self, results: Sequence[Tensor]) -> None:
        named = dict(zip(self._names, results, strict=True))
        for name, result in named.items():
            check_finite(name, result)
        for name, place, expected in self._expected:
            check_close(name, named[name][place], expected, self._dtype)


@dataclass(frozen=True)
class RowThroughput:
    workload: Rows

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        rows = self.workload
        inputs, key_bias = rows.inputs(), rows.key_bias()

        def checked_call(phase: str, reference: Reference, contender: str) -> Call:
            call = bind(*_prepare(key_bias, inputs, contender), phase)
            reference.check(call())
            return call

        for phase in phases:
            calls = functools.partial(checked_call, phase, Reference(inputs, key_bias, phase))
            yield race(Row(name, phase, "TFLOP/s"), rows.device, _contenders(peers), calls, rows.flops(phase))


@dataclass(frozen=True)
class RowMemory:
    workload: Rows

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        prepare = functools.partial(_prepare, self.workload.key_bias(), self.workload.inputs())
        return peak_rows(name, phases, _contenders(peers), prepare)
