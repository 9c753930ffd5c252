"""Cases that measure the stand-alone softmax, in GB/s."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import foveal
from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.measuring.check import check_close, check_finite
from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.measuring.race import race
from foveal._cli.bench.measuring.timing import Call
from foveal._operations import _softmax
from foveal._runtime._kernels import Kernel
from foveal._torch import _benchmarking

SCALE = 0.125
HIDDEN_SHARE = 0.1

Softmax = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Scores:
    """A matrix [B,H,Sq,Sk], under a byte mask that its heads share."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return self.shape[0], 1, *self.shape[2:]

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """x, hidden and grad_out, the same on every call."""
        generator = torch.Generator(self.device).manual_seed(0)
        x, grad_out = (
            torch.randn(self.shape, generator=generator, dtype=self.dtype, device=self.device)
            for _ in range(2)
        )
        hidden = torch.rand(self.mask_shape, generator=generator, device=self.device) < HIDDEN_SHARE
        return x, hidden, grad_out

    def bytes_moved(self, phase: str) -> int:
        matrix = torch.Size(self.shape).numel() * self.dtype.itemsize
        return 2 * matrix + torch.Size(self.mask_shape).numel() if phase == "fwd" else 3 * matrix

    def family(self) -> "Scores":
        return self

    def compile_kernels(self, phase: str) -> list[Kernel]:
        x = torch.empty(self.shape, dtype=self.dtype)
        if phase == "fwd":
            return _softmax.compile_kernels(x, torch.empty(self.mask_shape, dtype=torch.bool), hiding="exact")
        return _softmax.compile_kernels(x, x, hiding=None)


def _plain(x: Tensor, hidden: Tensor) -> Tensor:
    return (x * SCALE).masked_fill(hidden, -torch.inf).softmax(-1)


def _compiled() -> Softmax:
    torch.compiler.reset()  # past its limit of recompilations, torch.compile would run the unfused version
    _benchmarking.allow_repeated_backward()
    return torch.compile(_plain, dynamic=False, fullgraph=True)


CONTENDERS: dict[str, Callable[[], Softmax]] = {
    OURS: lambda: functools.partial(foveal.scaled_masked_softmax, scale=SCALE),
    "plain": lambda: _plain,
    "compiled": _compiled,
}


def bind(softmax: Softmax, phase: str, x: Tensor, hidden: Tensor, grad_out: Tensor) -> Callable[[], Tensor]:
    """One pass as a call with no arguments. It returns out for "fwd" and the gradient of x for "bwd"."""
    if phase == "fwd":
        return lambda: softmax(x, hidden)
    leaf = x.detach().requires_grad_()
    out = softmax(leaf, hidden)
    return lambda: torch.autograd.grad(out, leaf, grad_out, retain_graph=True)[0]


def check(phase: str, result: Tensor, x: Tensor, hidden: Tensor, grad_out: Tensor) -> None:
    """Compares the first and the last head with plain fp32."""
    name = "out" if phase == "fwd" else "the gradient"
    check_finite(name, result)
    for head in (0, 0), (-1, -1):
        expected = bind(_plain, phase, x[head].float(), hidden[head], grad_out[head].float())()
        check_close(name, result[head], expected)


@dataclass(frozen=True)
class Bandwidth:
    workload: Scores

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]:
        scores = self.workload
        inputs = scores.inputs()

        def checked_call(phase: str, contender: str) -> Call:
            call = bind(CONTENDERS[contender](), phase, *inputs)
            check(phase, call(), *inputs)
            return call

        contenders = [OURS, *(peer for peer in peers if peer in CONTENDERS)]
        for phase in phases:
            calls = functools.partial(checked_call, phase)
            yield race(Row(name, phase, "GB/s"), scores.device, contenders, calls, scores.bytes_moved(phase))
