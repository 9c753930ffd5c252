"""Times each contender whose results are right, and turns its seconds into the row's unit."""

from collections.abc import Callable, Iterable

from foveal._cli.bench.cases.case import Row
from foveal._cli.bench.measuring.timing import Call, device_seconds, time_interleaved, wall_seconds

# What one of each unit stands for: operations or bytes a second, or seconds.
UNITS = {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "GB/s": 1e9, "µs": 1e-6}


def race(
    row: Row, device: str, contenders: Iterable[str], checked_call: Callable[[str], Call], amount: float
) -> Row:
    """`checked_call` gives a contender's call or raises. `amount` is the operations or bytes of one call."""
    calls = {}
    for contender in contenders:
        with row.attempt(contender):
            calls[contender] = checked_call(contender)
        if row.error:
            break
    clock = device_seconds if device == "cuda" else wall_seconds
    for contender, seconds in time_interleaved(calls, clock).items():
        row.values[contender] = (amount / seconds if row.higher_is_better else seconds) / UNITS[row.unit]
    return row
