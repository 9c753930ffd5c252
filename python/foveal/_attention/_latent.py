"""A `v` that is a slice of `k`, whose gradient can go straight to k's.

Under `key_indices`, atomic additions limit a GPU's backward, and one sum for both gradients has half as many.
"""

import weakref
from typing import Any

from torch import Tensor

from foveal import _torch

# Autograd's names for the views whose backward only pads a gradient with zeros.
_SLICES = frozenset({"SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0", "AliasBackward0"})


class Onlookers:
    """Who might look at v's own gradient. It does not keep v alive, and nor may the saved tensors."""

    def __init__(self, v: Tensor) -> None:
        self._v = weakref.ref(v)
        self._hooks = _torch.hooks_of(v)

    def exist(self) -> bool:
        # Only a tensor that somebody still holds can be an input of torch.autograd.grad.
        v = self._v()
        return bool(self._hooks) or (v is not None and (v.retains_grad or not _torch.is_whole_backward()))


def is_slice(k: Tensor, v: Tensor) -> bool:
    """Whether v is k's leading channels."""
    return (k.data_ptr(), k.stride(), k.shape[:-1]) == (v.data_ptr(), v.stride(), v.shape[:-1])


def passes_gradient_to_k(k_edge: tuple[Any, int], v_edge: tuple[Any, int], onlookers: Onlookers) -> bool:
    """Whether a slice's gradient goes to k's, and nothing looks at it on the way."""
    if v_edge == k_edge:
        return True
    node = v_edge[0]
    return node.name() in _SLICES and node.next_functions == (k_edge,) and not onlookers.exist()
