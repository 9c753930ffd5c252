"""The same values at other places in memory. What lies between and around them is NaN, or 1 in a mask."""

import math

import torch


def restride(tensor, order=None, steps=None, margins=None, offset=0):
    """A copy whose axes lie in `order` (outermost first), with steps and unused entries at their ends."""
    order = order or range(tensor.ndim)
    steps, margins = steps or {}, margins or {}
    strides = [0] * tensor.ndim
    extent = 1
    for axis in reversed(order):
        from_end = axis - tensor.ndim
        strides[axis] = extent * steps.get(from_end, 1)
        extent = strides[axis] * (max(tensor.shape[axis], 1) + margins.get(from_end, 0))
    memory = tensor.new_full((offset + extent,), math.nan if tensor.is_floating_point() else 1)
    return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)


def _swapped(tensor, first, second):
    order = list(range(tensor.ndim))
    order[first], order[second] = order[second], order[first]
    return restride(tensor, order)


# Layouts that models commonly produce, which a GPU reads in place.
USUAL = {
    "heads-first": lambda tensor: _swapped(tensor, -3, -2),
    "sequence-first": lambda tensor: _swapped(tensor, 0, -3),
    "every-second-row": lambda tensor: restride(tensor, steps={-3: 2}),
    "slice-of-rows": lambda tensor: restride(tensor, margins={-3: 5}),
    "slice-of-heads": lambda tensor: restride(tensor, margins={-2: 3}, offset=64),
    "slice-of-channels": lambda tensor: restride(tensor, margins={-1: 8}, offset=8),
}
ODD = {
    "misaligned": lambda tensor: restride(tensor, offset=1),
    "odd-pitch": lambda tensor: restride(tensor, margins={-1: 1}),
    "every-second-channel": lambda tensor: restride(tensor, steps={-1: 2}),
    "channels-first": lambda tensor: restride(tensor, list(reversed(range(tensor.ndim)))),
}
STRIDES = USUAL | ODD

# For masks and biases, of two axes or more.
GRID_STRIDES = {
    "transposed": lambda tensor: _swapped(tensor, -2, -1),
    "reversed-axes": ODD["channels-first"],
    "misaligned": ODD["misaligned"],
    "odd-pitch": ODD["odd-pitch"],
    "wide-pitch": lambda tensor: restride(tensor, margins={-1: 16, -2: 3}, offset=16),
    "every-second-key": lambda tensor: restride(tensor, steps={-1: 2}),
}


class Guarded:
    """A contiguous tensor between two bands of a known value."""

    BAND = 1 << 16

    def __init__(self, tensor, value):
        self._value = value
        self._memory = tensor.new_full((tensor.numel() + 2 * self.BAND,), value)
        self.tensor = self._memory[self.BAND : self.BAND + tensor.numel()].view(tensor.shape).copy_(tensor)

    def intact(self):
        return bool((torch.cat([self._memory[: self.BAND], self._memory[-self.BAND :]]) == self._value).all())
