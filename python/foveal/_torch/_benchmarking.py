"""The private names that only the benchmark needs."""

import torch

flash_attention_forward = torch.ops.aten._flash_attention_forward.default


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def allow_repeated_backward() -> None:
    """Keeps a compiled backward from reusing its saved tensors' memory, so that it can run many times."""
    torch._functorch.config.donated_buffer = False
