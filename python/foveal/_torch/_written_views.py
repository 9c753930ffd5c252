"""Keeps Inductor from misplacing a view that an operator writes. It rebuilds one with as_strided."""

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def fix_place(view: Tensor, name: str) -> None:
    """Only concerns a view that was made inside the function being compiled."""
    if not isinstance(view, FunctionalTensor):
        return
    base = view._inference_mode_base if torch.is_inference_mode_enabled() else view._base
    if base is None:
        return
    # Inductor would add the base's offset twice.
    if base.storage_offset() != 0:
        raise ValueError(
            f"{name} is a view, made in a compiled function, of a tensor that is itself a slice, and "
            "PyTorch would misplace the write; make the view outside, or pass in the whole pool"
        )
    # It would put 0 in place of a symbolic offset, so the symbols become constants.
    offset = view.storage_offset()
    if isinstance(offset, torch.SymInt):
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)
