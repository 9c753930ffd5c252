"""Checks an argument's rank under the name and the layout that its own library gives it."""

from torch import Tensor

from foveal._runtime._tensors import check_tensor


def check_axes(tensor: Tensor, name: str, *axes: str | int) -> None:
    """An axis that is given as an int must have that size."""
    check_tensor(tensor, name)
    if tensor.dim() == len(axes) and all(
        isinstance(axis, str) or size == axis for size, axis in zip(tensor.shape, axes, strict=True)
    ):
        return
    raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{', '.join(map(str, axes))}]")
