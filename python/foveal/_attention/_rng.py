"""The random state for a dropout call that was given none."""

import torch
from torch import Tensor

from foveal._attention._options import Options


def lacks_state(options: Options) -> bool:
    probability = options.get("dropout_p")
    if probability is None or "rng_state" in options:
        return False
    # The core refuses a tensor, and comparing one would synchronise. The test for a float is only quicker.
    return (type(probability) is float or not isinstance(probability, Tensor)) and probability != 0


def draw_state(q: Tensor) -> Tensor:
    """From PyTorch's generator, so that it follows seeds, checkpointing, compilers and graph replays."""
    return torch.randint(2**62, (2,), dtype=torch.int64, device=q.device)


def placeholder_state(q: Tensor) -> Tensor:
    """For a call that is only planned, and so must not advance the generator."""
    return q.new_empty(2, dtype=torch.int64)
