"""The softmax's two passes, with the scale as Megatron gives it."""

import torch
from torch import Tensor

from foveal._operations import _softmax
from foveal._runtime import _scalars, _tensors
from foveal.compat._numbers import number

# Callers pass an element of a CPU tensor.
Scale = Tensor | float


@torch.no_grad()
def forward(
    x: Tensor, mask: Tensor | None, scale: Scale, hiding: _softmax.Hiding = "exact", *, causal: bool = False
) -> Tensor:
    return _softmax.forward(x, mask, _number(scale), causal, hiding)


def backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: Scale) -> Tensor:
    """The gradient of the forward's input, as a new tensor."""
    return _backward(output_grads, softmax_results, scale_factor, causal=False)


def causal_backward(output_grads: Tensor, softmax_results: Tensor, scale_factor: Scale) -> Tensor:
    """The gradient of the forward's input, as a new tensor. It reads nothing above the diagonal."""
    return _backward(output_grads, softmax_results, scale_factor, causal=True)


@torch.no_grad()
def _backward(grad_out: Tensor, out: Tensor, scale: Scale, causal: bool) -> Tensor:
    _tensors.check_tensor(grad_out, "output_grads")
    _tensors.check_tensor(out, "softmax_results")
    return _softmax.backward(out, grad_out, _number(scale), causal)


def _number(scale: Scale) -> float:
    return _scalars.real(number(scale), "scale_factor", "a float, or a tensor that holds one")
