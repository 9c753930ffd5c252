"""Runs of tokens, such as documents: the forms in which they are given, and where each starts and ends."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveal.masks._arguments import Integers, as_counts, as_rows, check_count, is_row, move, require

PADDING_ID = -1


def ids_from_lengths(lengths: Integers, length: int | None = None) -> Tensor:
    """int64 [batch or 1, length]: for each token, the index in `lengths` of the run that holds it.

    Args:
        lengths: [runs] or [batch, runs]. Zeros are allowed, and lists may differ in size.
        length: the tokens in a row; those after the last run get the id -1. By default the largest total,
            which has to be read from the device.
    """
    ends = as_counts("lengths", lengths).cumsum(1).contiguous()
    if length is None:
        length = _largest_total(lengths, ends)
    check_count("length", length)
    require(ends <= length, "the running total of lengths must not exceed length", ends)
    tokens = torch.arange(length, device=ends.device).repeat(len(ends), 1)
    ids = torch.searchsorted(ends, tokens, right=True)
    return ids.where(ids < ends.shape[1], PADDING_ID)


def _largest_total(lengths: Integers, ends: Tensor) -> int:
    if ends.numel() == 0:
        return 0
    if isinstance(lengths, Tensor):
        return int(ends.max())
    # Summed in Python, a list gives a size that torch.compile knows.
    rows = lengths if is_row(lengths[0]) else [lengths]
    return int(max([sum(row) for row in rows]))  # type: ignore[arg-type]


def ids_from_positions(position_ids: Integers) -> Tensor:
    """int64 [batch or 1, tokens], from 0: a run starts wherever a position is not the previous plus 1."""
    positions = as_rows("position_ids", position_ids)
    return _number_runs(positions - torch.arange(positions.shape[1], device=positions.device))


class Runs(NamedTuple):
    """For each token, the id, the first token and the end of its run. Each is [batch or 1, tokens]."""

    ids: Tensor
    start: Tensor
    end: Tensor

    def tokens(self) -> Tensor:
        return torch.arange(self.ids.shape[1], device=self.ids.device)


def runs_of(ids: Tensor) -> Runs:
    numbers = _number_runs(ids).contiguous()
    return Runs(ids, torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True))


def _number_runs(ids: Tensor) -> Tensor:
    return (ids != _previous(ids)).cumsum(1)


def _previous(rows: Tensor) -> Tensor:
    """Each entry's left neighbour, with the first standing in for its own."""
    return torch.cat((rows[:, :1], rows[:, :-1]), dim=1)


def returning(ids: Tensor, first_token: Tensor | int = 0) -> Tensor:
    """Marks the tokens whose id is back after a gap, not counting its uses before their `first_token`."""
    in_order, tokens = ids.sort(dim=1, stable=True)
    after_gap = (in_order == _previous(in_order)) & (tokens > _previous(tokens) + 1)
    last_use = torch.empty_like(tokens).scatter(1, tokens, _previous(tokens).where(after_gap, -1))
    return last_use >= first_token


def checked_runs(name: str, value: Integers) -> Runs:
    ids = as_rows(name, value)
    require(~returning(ids), f"equal {name} must be next to each other", ids)
    return runs_of(ids)


def read_documents(document_ids: Integers | None, length: int | None, device: torch.device) -> Runs:
    """With no ids, one document of `length` tokens."""
    if length is not None:
        check_count("length", length)
    if document_ids is None:
        if length is None:
            raise TypeError("give length or document_ids")
        zeros = torch.zeros(1, length, dtype=torch.int64, device=device)
        return Runs(zeros, zeros, zeros + length)
    ids, start, end = checked_runs("document_ids", document_ids)
    if length is not None and length != ids.shape[1]:
        raise ValueError(f"document_ids has {ids.shape[1]} tokens in a row; it must have {length}")
    return Runs(move(ids, device), move(start, device), move(end, device))
