"""Clocks for one call, and the interleaving that makes contenders' times comparable."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from foveal._torch import _benchmarking

Call = Callable[[], object]
Clock = Callable[[Call], float]

ROUNDS = 3
CALLS_PER_ROUND = 5
PAUSE_SECONDS = 0.03
FLUSH_BYTES = 256 << 20
SLEEP_CYCLES = (1_000_000, 4_000_000, 16_000_000)
HOLD_CYCLES = 40_000_000  # outlasts the longest sleep and a call of 10 ms
CALLS_PER_HOST_SAMPLE = 100  # few enough that the launch queue never fills and blocks the host


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


def device_seconds(call: Call) -> float:
    """GPU time of everything that `call` enqueues, starting from a cold L2."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for cycles in SLEEP_CYCLES:
        _benchmarking.spin_gpu(cycles)
        _flush_buffer().max()
        start.record()
        call()
        end.record()
        # Had the GPU already started, it may have waited for the host: try again with a longer sleep.
        host_ran_ahead = not start.query()
        torch.cuda.synchronize()
        if host_ran_ahead:
            break
    return start.elapsed_time(end) / 1e3


def crowded(call: Call, sms: int) -> Call:
    """`call` while other streams hold that many SMs, as NCCL's kernels do."""
    streams = [torch.cuda.Stream() for _ in range(sms)]

    def run() -> object:
        # These start at once, while the stream that is timed still sleeps.
        for stream in streams:
            with torch.cuda.stream(stream):
                _benchmarking.spin_gpu(HOLD_CYCLES)
        return call()

    return run


def wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def host_seconds(call: Call) -> float:
    """Time that the host spends in a call whose GPU work it does not wait for."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_HOST_SAMPLE):
        call()
    return (time.perf_counter() - start) / CALLS_PER_HOST_SAMPLE


def time_interleaved(calls: Mapping[str, Call], clock: Clock = device_seconds) -> dict[str, float]:
    """Median seconds of each call. Contenders take turns, so a drifting clock rate affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)  # every contender starts in the same power state
            call()
            samples[name] += [clock(call) for _ in range(CALLS_PER_ROUND)]
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
