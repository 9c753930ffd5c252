"""Keeps torch.compile out of functions that PyTorch calls back.

While compiled code runs, Dynamo traces every frame that starts, even a backward or an operator's kernel.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame


def untraced(function: Function) -> Function:
    """torch.compiler.disable would do too, but it wraps each call and takes seconds to import."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function
