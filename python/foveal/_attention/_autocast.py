"""What autocast does to the arguments of an attention call."""

import torch
from torch import Tensor

from foveal._attention._options import BIASES, Options
from foveal._runtime._strides import widened

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def inputs(q: Tensor, k: Tensor, v: Tensor, *, paged: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as for PyTorch's own attention. But a pool is never copied, so q takes its dtype."""
    if not paged:
        return cast(q), cast(k), cast(v)
    return q.to(k.dtype) if _is_castable(q) and _is_castable(k) else cast(q), k, v


def bias(values: Tensor, q: Tensor) -> Tensor:
    """Never narrowed. One that autocast has left in another 16-bit dtype than q's becomes float32."""
    if values.dtype == q.dtype or values.dtype not in (torch.float16, torch.bfloat16) or not _applies(q):
        return values
    return widened(values)


def widen_biases(options: Options, q: Tensor) -> None:
    for name in BIASES:
        if name in options:
            options[name] = bias(options[name], q)


def disabled(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def _applies(tensor: Tensor) -> bool:
    device = tensor.device.type
    return device in ("cpu", "cuda") and torch.is_autocast_enabled(device)


def _is_castable(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _CASTABLE and _applies(tensor)


def cast(tensor: Tensor) -> Tensor:
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_castable(tensor) else tensor
