"""What every group of cases provides, and the rows that it produces."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.measuring.timing import Call
from foveal._runtime._kernels import Kernel

PHASES = ("fwd", "bwd")

# (phase, contender) -> that pass as a call, once its results have passed the check
CheckedCalls = Callable[[str, str], Call]


@dataclass
class Row:
    """One pass of one case: a figure for each contender that ran, and a reason for each that did not."""

    case: str
    phase: str
    unit: str
    values: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def error(self) -> str | None:
        return self.failures.get(OURS)

    @property
    def higher_is_better(self) -> bool:
        return self.unit.endswith("/s")

    def ratio(self) -> tuple[float, str] | None:
        """Our figure over cuDNN's, or over the best peer's if cuDNN has none; and that peer's name."""
        peers = {name: value for name, value in self.values.items() if name != OURS and value > 0}
        if OURS not in self.values or not peers:
            return None
        best = max if self.higher_is_better else min
        peer = "cudnn" if "cudnn" in peers else best(peers, key=peers.__getitem__)
        return self.values[OURS] / peers[peer], peer

    @contextlib.contextmanager
    def attempt(self, contender: str) -> Iterator[None]:
        """Records a failure of `contender` inside the block, so that the rest of the run is not lost."""
        with warnings.catch_warnings(record=True) as caught:  # PyTorch says why a kernel declined in warnings
            warnings.simplefilter("always")
            try:
                yield
            except Exception as error:
                notes = (str(warning.message).partition(" (Triggered internally")[0] for warning in caught)
                self.failures[contender] = " ".join([f"{type(error).__name__}: {error}", *notes])


class Work(Protocol):
    """What the command asks of any kind of workload."""

    @property
    def device(self) -> str: ...

    def family(self) -> Hashable:
        """Equal among workloads that are likely to share their kernels."""

    def compile_kernels(self, phase: str) -> list[Kernel]: ...


class Case(Protocol):
    @property
    def workload(self) -> Work: ...

    def measure(self, name: str, phases: Sequence[str], peers: Sequence[str]) -> Iterator[Row]: ...
