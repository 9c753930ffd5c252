"""Exact fused attention for NVIDIA GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING

from foveal._native import version as __version__

__all__ = [
    "Quantised",
    "Rotary",
    "__version__",
    "append_kv",
    "attention",
    "compat",
    "distributed",
    "evoformer_attention",
    "explain",
    "masks",
    "merge",
    "quantise",
    "scaled_masked_softmax",
    "use_backend",
]

# These need torch, which is imported only when one of them is first used.
_MODULES = {
    "Rotary": "_operations._append",
    "append_kv": "_operations._append",
    "merge": "_operations._merge",
    "Quantised": "_operations._quantise",
    "quantise": "_operations._quantise",
    "attention": "_attention._api",
    "explain": "_attention._api",
    "evoformer_attention": "_operations._evoformer",
    "scaled_masked_softmax": "_operations._softmax",
    "use_backend": "_runtime._backend",
}

if TYPE_CHECKING:
    from foveal import compat, distributed, masks
    from foveal._attention._api import attention, explain
    from foveal._operations._append import Rotary, append_kv
    from foveal._operations._evoformer import evoformer_attention
    from foveal._operations._merge import merge
    from foveal._operations._quantise import Quantised, quantise
    from foveal._operations._softmax import scaled_masked_softmax
    from foveal._runtime._backend import use_backend
else:

    def __getattr__(name: str) -> object:
        if name in ("compat", "distributed", "masks"):
            return importlib.import_module(f"foveal.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'foveal' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"foveal.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
