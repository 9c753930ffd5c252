"""Whether the command line can use the current GPU."""

import torch

import foveal
from foveal import _native


def why_no_gpu() -> str | None:
    """What keeps `foveal.attention` from running on the current GPU, or None if nothing does."""
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    x = torch.empty(1, 128, 1, 64, dtype=torch.bfloat16, device="cuda")
    major, minor = torch.cuda.get_device_capability()
    try:
        foveal.explain(x, x, x)
        _native.nvrtc_for(10 * major + minor)
    except (ValueError, RuntimeError) as error:
        return f"foveal cannot use the {torch.cuda.get_device_name()} ({error})"
    return None
