"""Has the core check the call that the shards stand for.

A shard's own call would miss some faults, report others in local sizes, and could fail on some ranks only.
"""

from torch import Tensor

from foveal import _native
from foveal._attention import _explicit
from foveal._attention._options import SEQUENCE_INDICES, Options
from foveal._runtime import _indices, _tensors
from foveal.distributed._heads import options_of_heads
from foveal.distributed._parts import HEADS, ROWS, resized


def check_whole_call(
    q: Tensor, k: Tensor, v: Tensor, length: int, with_backward: bool, options: Options
) -> None:
    """`options` are normalised. Index values are checked wherever `foveal.attention` would check them."""
    q, k, v = (_stand_in(x, resized(x, ROWS, length)) for x in (q, k, v))
    out = _stand_in(q, resized(q, -1, v.shape[-1]))
    _native.explain_forward((q, k, v, out, None, None, None), options, _tensors.to_capsule)

    if not options.keys().isdisjoint(SEQUENCE_INDICES) and _indices.host_checks(q.device):
        # With no heads, checking the indices is all that a call does.
        options = options_of_heads(options, range(0), q.shape[HEADS])
        q, k, v = (x.narrow(HEADS, 0, 0) for x in (q, k, v))
        out, _, stats = _explicit.forward(q, k, v, **options)
        if with_backward:
            _explicit.backward(out, q, k, v, out, stats=stats, **options)


def _stand_in(like: Tensor, shape: list[int]) -> Tensor:
    """Takes next to no memory, and is never read or written."""
    return like.new_empty(sum(shape)).as_strided(shape, [1] * len(shape))
