"""`use_alibi` and `alibi_mode` as options of `foveal.attention`."""

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal.compat._flags import flag


def options(q: Tensor, use_alibi: bool, alibi_mode: int) -> Options:
    if not flag(use_alibi, "use_alibi"):
        return {}
    if alibi_mode not in (0, 1):
        raise ValueError(f"alibi_mode is {alibi_mode!r}; it must be 0 (linear) or 1 (square root)")
    return {
        "alibi_slopes": _slopes(q.shape[-2], q.device),
        "alibi_distance": "sqrt" if alibi_mode else "linear",
    }


def _slopes(heads: int, device: torch.device) -> Tensor:
    """2^(-8k/n) for k = 1..n, where n is the largest power of two in `heads`; then 2^(-4k/n) for odd k."""

    def powers(first: float, last: float, count: int) -> Tensor:
        return torch.logspace(-first, -last, count, base=2, dtype=torch.float32, device=device)

    n = 1
    while 2 * n <= heads:
        n *= 2
    slopes = powers(8 / n, 8, min(n, heads))
    rest = heads - n
    return torch.cat([slopes, powers(4 / n, 4 * (2 * rest - 1) / n, rest)]) if rest > 0 else slopes
