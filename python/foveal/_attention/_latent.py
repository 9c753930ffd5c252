"""A `v` that is a slice of `k`, whose gradient can go straight to k's.

Under `key_indices`, atomic additions limit a GPU's backward, and one sum for both gradients has half as many.
"""

from typing import Any

from torch import Tensor

from foveal import _torch

# Autograd's names for the views whose backward only pads a gradient with zeros.
_SLICES = frozenset({"SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0", "AliasBackward0"})


def passes_gradient_to_k(k: Tensor, v: Tensor, k_edge: tuple[Any, int], v_edge: tuple[Any, int]) -> bool:
    """Whether v is k's leading channels, and nothing looks at its gradient on the way to k's."""
    node = v_edge[0]
    if node is None or (k.data_ptr(), k.stride(), k.shape[:-1]) != (v.data_ptr(), v.stride(), v.shape[:-1]):
        return False
    if v_edge == k_edge:
        return True
    is_watched = v.retains_grad or _torch.has_hooks(v)
    return not is_watched and node.name() in _SLICES and node.next_functions == (k_edge,)
