"""Digests of index tensors and masks, for ranks to compare. They are computed on the tensors' device."""

import torch
from torch import Tensor

from foveal._attention._options import TABLE, Options
from foveal._attention._spreads import Spread
from foveal._runtime._strides import unexpanded

# The options that can be tensors, and on which the ranks must agree.
DIGESTED = tuple(
    name
    for name, option in TABLE.items()
    if (option.schema == "Tensor" or isinstance(option.schema, Spread)) and not option.may_differ
)

# Arbitrary odd numbers. Products wrap round in 64 bits.
_POSITION_STEP = 0x5C8F_3B17_A94D_62E5
_MULTIPLIERS = (0x6D2B_91F4_07C5_38AB, 0x4A71_E6D9_B32F_85C3)


def digests(options: Options, device: torch.device) -> Tensor | None:
    """int64, with an entry for each of DIGESTED; or None if there is nothing to digest."""
    # Floating-point tensors are left out, since ranks may round them differently.
    given = {
        at: x
        for at, name in enumerate(DIGESTED)
        if isinstance(x := options.get(name), Tensor) and not x.is_floating_point()
    }
    if not given:
        return None
    words = [_words(x) for x in given.values()]
    mixed = torch.cat(words)
    mixed.add_(torch.arange(len(mixed), device=device), alpha=_POSITION_STEP)
    # In a plain weighted sum, changes to two entries could easily cancel.
    for multiplier in _MULTIPLIERS:
        mixed.mul_(multiplier).bitwise_xor_(mixed >> 31)
    result = torch.zeros(len(DIGESTED), dtype=torch.int64, device=device)
    for at, part in zip(given, mixed.split([len(x) for x in words]), strict=True):
        torch.sum(part, 0, out=result[at])
    return result


def _words(x: Tensor) -> Tensor:
    if x.dtype is not torch.bool:
        return x.flatten().long()
    stored = unexpanded(x)
    packed = x.new_zeros(-(-stored.numel() // 8), dtype=torch.int64)
    packed.view(torch.bool)[: stored.numel()].view(stored.shape).copy_(stored)
    return packed
