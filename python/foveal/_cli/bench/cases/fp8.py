"""Cases that measure the forward on e4m3 q, k and v, and quantising them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

import foveal
from foveal._attention import _explicit
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.cases.neighbours import NEIGHBOUR
from foveal._cli.bench.measuring.check import Reference, check_close
from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call
from foveal._cli.bench.workloads.workload import Workload
from foveal._operations import _quantise
from foveal._runtime._kernels import Kernel

_E4M3 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Fp8Forward:
    """No peer runs."""

    shapes: Workload

    @property
    def workload(self) -> "Fp8Forward":
        return self

    @property
    def device(self) -> str:
        return self.shapes.device

    def family(self) -> Hashable:
        return _E4M3, self.shapes.family()

    def compile_kernels(self, phase: str) -> list[Kernel]:
        q, k, v, _ = (torch.empty(shape, dtype=_E4M3) for shape in self.shapes.shapes())
        return _explicit.compile_kernels(q, k, v, **self.shapes.options("cpu")) if phase == "fwd" else []

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if "fwd" in phases:
            row = Row(name, "fwd", "TFLOP/s")
            yield race(row, self.device, [OURS], self._checked_call, self.shapes.flops("fwd"))

    def _checked_call(self, contender: str) -> Call:
        inputs, options = self.shapes.inputs(), self.shapes.options()
        q, k, v = (x.to(_E4M3) for x in inputs[:3])

        def call() -> tuple[torch.Tensor]:
            return (foveal.attention(q, k, v, **options),)

        Reference(self.shapes, inputs._replace(q=q, k=k, v=v)).check("fwd", call(), _E4M3)
        return call


@dataclass(frozen=True)
class Quantising(Fp8Forward):
    """In µs. With `attends`, the attention follows, and the neighbour is that in 16 bits."""

    attends: bool

    def family(self) -> Hashable:
        return "quantising", self.shapes.family()

    def compile_kernels(self, phase: str) -> list[Kernel]:
        if phase != "fwd":
            return []
        q, k, v, _ = (torch.empty(shape, dtype=self.shapes.dtype) for shape in self.shapes.shapes())
        neighbour = self.shapes.compile_kernels(phase) if self.attends else []
        return [*_quantise.compile_kernels(q, k, v), *super().compile_kernels(phase), *neighbour]

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        if "fwd" in phases:
            columns = [OURS, NEIGHBOUR] if self.attends else [OURS]
            yield race(Row(name, "fwd", "µs"), self.device, columns, self._checked_call, 0)

    def _checked_call(self, contender: str) -> Call:
        inputs, options = self.shapes.inputs(), self.shapes.options()
        q, k, v = (x.detach() for x in inputs[:3])
        if contender == NEIGHBOUR:
            return lambda: (foveal.attention(q, k, v, **options),)
        rounded = foveal.quantise(q, k, v)
        real = inputs._replace(
            q=rounded.q.float() * rounded.q_scale,
            k=rounded.k.float() * rounded.k_scale[:, None, :, None],
            v=rounded.v.float() * rounded.v_scale[:, None, :, None],
        )
        for name, wide, narrow in zip("qkv", (q, k - k.mean(1, keepdim=True), v), real, strict=False):
            check_close(name, narrow, wide.float(), _E4M3)
        Reference(self.shapes, real).check("fwd", [rounded.attend(**options)], _E4M3)
        if self.attends:
            return lambda: (foveal.quantise(q, k, v).attend(**options),)
        return lambda: (foveal.quantise(q, k, v).k,)
