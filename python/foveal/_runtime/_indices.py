"""When the host may read the values of index tensors."""

import os

import torch


def host_checks(device: torch.device) -> bool:
    """The core's rule. Where the host does not check them, bad values must give NaN."""
    return device.type == "cpu" or os.environ.get("FOVEAL_CHECK") == "1"
