"""DTensors and jagged nested tensors, whose calls are restated for the plain tensors inside them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from foveal._attention import _jagged
from foveal._attention._options import Options, spoken

# q, k, v, the keywords, and a function from (out,) or (out, lse) to the caller's results.
Unwrapped = tuple[Tensor, Tensor, Tensor, Options, Callable[..., tuple[Tensor, ...]]]


def unwrap(q: Any, k: Any, v: Any, out: Tensor | None, given: Options, runs: bool = True) -> Unwrapped | None:
    """None if q and k are neither. `runs` is False for a call that is only planned."""
    sharded = _is_dtensor(q) or _is_dtensor(k)
    if not (sharded or _jagged.is_jagged(q) or _jagged.is_jagged(k)):
        return None
    if out is not None:
        raise ValueError("out is given, but is not taken with DTensors or nested tensors; pass plain tensors")
    if not sharded:
        return _jagged.unwrap(q, k, v, given)
    from foveal._attention import _sharded

    return _sharded.unwrap(q, k, v, given, runs)


def refuse_dtensors(arguments: Options) -> None:
    """For a call whose q is plain."""
    for name, value in arguments.items():
        if _is_dtensor(value):
            raise TypeError(
                f"{spoken(name)} is a DTensor, but q is not; pass this rank's part of it, from to_local()"
            )


def _is_dtensor(value: object) -> bool:
    # By name, because importing its module takes seconds.
    return type(value).__name__ == "DTensor"
