"""Running a case through the private forward and backward."""

import re

import torch

from foveal._attention import _buffers, _explicit
from support.cases import FORWARD, GRADIENTS, nan_like, poisoned_allocations


def both_passes(case, *, saved="stats", out=None, grads=None, grad_dtype=None, arrange=torch.clone, **shared):
    """`arrange` lays out the buffers for the gradients of biases and sinks."""
    options = case.options | shared
    learned = {name: arrange(nan_like(tensor, grad_dtype)) for name, tensor in case.learned().items()}
    with poisoned_allocations():
        if out is None:
            out, lse, stats, residual = _explicit.forward_and_residual(*case.inputs, **options)
        else:
            residual = _buffers.new_residual(out)
            out, lse, stats = _explicit.forward(*case.inputs, out=out, residual=residual, **options)
        options.pop("out_dtype", None)
        options[saved] = {"stats": stats, "lse": lse}[saved]
        grads = _explicit.backward(
            case.grad_out,
            *case.inputs,
            out,
            residual=residual,
            grad_lse=case.grad_lse,
            grads=grads,
            grad_dtype=grad_dtype,
            grad_bias=(learned.get("dbias0"), learned.get("dbias1")),
            grad_sinks=learned.get("dsinks"),
            **options,
        )
    return dict(zip(FORWARD + GRADIENTS, (out, lse, *grads), strict=True)) | learned


def workspace_bytes(case):
    """The least that both passes accept, which their refusals of less give away."""
    size = 0
    while True:
        try:
            both_passes(case, workspace=torch.empty(size, dtype=torch.uint8, device=case.q.device))
        except ValueError as refusal:
            needed = re.search(rf"workspace has {size} bytes, but this call needs (\d+)", str(refusal))
            if not needed:
                raise
            size = int(needed[1])
        else:
            return size
