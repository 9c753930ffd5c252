"""Checks PyTorch's tensors, and hands them and their stream to the extension module."""

from typing import Any

import torch
from torch import Tensor

from foveal import _native, _torch

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_NO_DISPATCH = Tensor.__torch_dispatch__

# The extension module reads plain tensors itself. Only the others, and negated views, reach `to_capsule`.
_native.read_directly(Tensor, "is_neg")


def check_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} has type {type(value).__name__}; it must be a torch.Tensor")
    if value.is_nested:
        raise TypeError(
            f"{name} is a nested tensor; pad it, or give foveal.attention its values and cu_seqlens"
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} has layout {value.layout}; it must be torch.strided")


def to_capsule(value: Any, name: str) -> object:
    check_tensor(value, name)
    if type(value).__torch_dispatch__ is not _NO_DISPATCH:
        raise TypeError(f"{name} is a {type(value).__name__}; here it must be a plain tensor")
    try:
        # DLPack cannot express a lazily negated view, nor the storageless zeros that some derivatives give.
        needs_copy = value.is_neg() or _torch.is_zero_tensor(value)
        return torch.to_dlpack(value.clone() if needs_copy else value)
    except (BufferError, RuntimeError) as error:
        kind = TypeError if value.is_cpu or value.is_cuda else ValueError
        raise kind(
            f"{name} is a {value.dtype} tensor on {value.device} whose memory cannot be read; it must be a "
            "plain tensor on the CPU or an NVIDIA GPU"
        ) from error


def result_dtypes(q: Tensor) -> tuple[torch.dtype, ...]:
    """Those that attention's output may have. The first is the default."""
    return (torch.bfloat16, torch.float16, torch.float32) if q.dtype in FP8 else (q.dtype, torch.float32)


def check_result_dtype(dtype: torch.dtype | None, name: str, q: Tensor) -> None:
    if dtype is None or dtype in result_dtypes(q):
        return
    narrow = "torch.bfloat16, torch.float16" if q.dtype in FP8 else f"q's dtype ({q.dtype})"
    raise TypeError(f"{name} is {dtype!r}; it must be {narrow} or torch.float32")


def stream_and_threads(tensor: Tensor) -> tuple[int, int]:
    """Where a call on this tensor's device runs."""
    if tensor.is_cuda:
        return _torch.current_raw_stream(tensor.get_device()), 0
    return 0, torch.get_num_threads()
