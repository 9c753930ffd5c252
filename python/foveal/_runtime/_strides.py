"""Finds the axes along which a tensor is only expanded, so that nothing copies it at its full size."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from foveal import _torch
from foveal._runtime._dispatch import may_get_gradient


def strides_may_change() -> bool:
    """An exported or traced program takes any strides later, so nothing may be decided by its example's."""
    if torch.compiler.is_compiling():
        return _torch.is_exporting()  # torch.compile recompiles for other strides.
    return torch.jit.is_tracing() or get_proxy_mode() is not None


def unexpanded(tensor: Tensor) -> Tensor:
    """A view with size 1 along each axis that is only expanded."""
    strides = tensor.stride()
    # Under vmap a tensor does not show that it requires grad, and the view would misplace its gradient.
    if 0 not in strides or strides_may_change() or _torch.transforms_active():
        return tensor
    return tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]


def widened(values: Tensor) -> Tensor:
    """In float32. A plain conversion would write out every axis that is only expanded."""
    return values.float() if may_get_gradient(values) else unexpanded(values).float().expand(values.shape)
