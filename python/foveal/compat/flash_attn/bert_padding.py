"""Moves between padded batches, [B, S, ...], and the packed rows that the varlen functions take."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveal.compat._axes import check_axes

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` in the rows that `indices` names."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either [B, S] mask marks. It synchronises.

    Returns:
        The rows, their indices among the B * S, cu_seqlens, the longest length, and how many tokens of each
        sequence `attention_mask` alone marks.
    """
    check_axes(attention_mask, "attention_mask", *hidden_states.shape[:2])
    kept = used = attention_mask.bool()
    if unused_mask is not None:
        check_axes(unused_mask, "unused_mask", *hidden_states.shape[:2])
        kept = used | unused_mask.bool()
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, where row b of the mask lists the lengths of the sequences in row b, then zeros."""
    lengths = attention_mask_in_length
    check_axes(lengths, "attention_mask_in_length", *hidden_states.shape[:2])
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _packed(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().squeeze(1)
    lengths = pad(lengths, (1, 0))
    rows = index_first_axis(padded.flatten(0, 1), indices)
    return rows, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
