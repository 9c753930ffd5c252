"""Keeps Inductor from misplacing a view that an operator writes. It rebuilds one with as_strided."""

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def static_offset(view: Tensor, name: str) -> int:
    """The storage offset, which from here on is a constant of any graph that is being traced."""
    if isinstance(view, FunctionalTensor):
        base = view._inference_mode_base if torch.is_inference_mode_enabled() else view._base
        # Inductor would add the base's offset twice.
        if base is not None and base.storage_offset() != 0:
            raise ValueError(
                f"{name} is a view, made in a compiled function, of a tensor that is itself a slice, and "
                "PyTorch would misplace the write; make the view outside, or pass in the whole pool"
            )
    offset = view.storage_offset()
    if isinstance(offset, torch.SymInt):
        # Inductor would put 0 in place of a symbolic offset.
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)
    return int(offset)
