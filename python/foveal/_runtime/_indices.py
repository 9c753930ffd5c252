"""The index tensors that place sequences among the rows, and when the host may read their values."""

import os

import torch

SEQUENCE_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "starts_k", "seqlens_q", "seqlens_k")


def host_checks(device: torch.device) -> bool:
    """As in the core. Where it does not, bad values must give NaN."""
    return device.type == "cpu" or os.environ.get("FOVEAL_CHECK") == "1"
