"""Turns ranks that disagree about a call into an error, where their transfers would hang or mix up data.

A rank cannot tell from its own arguments that another has changed its, so every call swaps a record of one
fixed size: a digest of the call, digests of its index tensors' values, and the call as text. The host reads
the records where it checks indices, or if the call is new to it. Otherwise the GPU compares them, and
nothing synchronises.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from foveal import _torch
from foveal._runtime import _indices
from foveal.distributed._digests import DIGESTED
from foveal.distributed._link import Link, gather

_VALUES = slice(1, 1 + len(DIGESTED))
_RECORD_WORDS = 256
_TEXT_BYTES = 8 * (_RECORD_WORDS - _VALUES.stop)
_REFUSAL = "refusal"
_agreed_digests: set[int] = set()


def agree(
    link: Link, device: torch.device, facts: Mapping[str, object], values: Tensor | None = None
) -> Tensor | None:
    """Raises ValueError unless every rank gives facts that print alike, and equal `values`, from `digests`.

    Where the host does not check indices, it returns instead whether the values are equal, on the device.
    """
    text = "\n".join(f"{name}: {value}" for name, value in facts.items())
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)
    host_checks = _indices.host_checks(device)
    host_reads = host_checks or digest not in _agreed_digests
    if host_reads:
        record = _record(digest, text).to(device)
    else:
        record = torch.zeros(_RECORD_WORDS, dtype=torch.int64, device=device)
        record[:1].fill_(digest)
    if values is not None:
        record[_VALUES].copy_(values)
    records = gather(link, record)
    if host_reads:
        _compare_facts(link.rank, digest, text, records.cpu())
        _agreed_digests.add(digest)
    else:
        _torch.assert_async((records[:, 0] == digest).all(), "foveal.distributed: the ranks' calls disagree")
    if values is None:
        return None
    equal = records[:, _VALUES] == records[0, _VALUES]
    if not host_checks:
        # Even where the host has just read: a rank that raised alone would leave the others waiting.
        return equal.all()
    if not equal.all():
        rank, at = (~equal).nonzero()[0].tolist()
        raise ValueError(
            f"the ranks' calls disagree: {DIGESTED[at]} holds other values on rank {rank} than on rank 0; it "
            "must describe the whole sequence, and be the same on every rank"
        )
    return None


@contextlib.contextmanager
def sharing_refusals(link: Link, device: torch.device) -> Iterator[None]:
    """For the checks before `agree`: an error in the block also ends the other ranks' wait there."""
    try:
        yield
    except Exception as refusal:
        gather(link, _record(0, f"{_REFUSAL}: {refusal}").to(device))
        raise


def _compare_facts(rank: int, digest: int, text: str, records: Tensor) -> None:
    for other_rank, other in enumerate(records[:, 0].tolist()):
        if other != digest:
            raise ValueError(_complaint(rank, text, other_rank, _text_of(records[other_rank])))


def _record(digest: int, text: str) -> Tensor:
    head = digest.to_bytes(8, "little", signed=True).ljust(8 * _VALUES.stop, b"\0")
    data = head + text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.int64)


def _text_of(record: Tensor) -> str:
    return bytes(record[_VALUES.stop :].view(torch.uint8).tolist()).decode(errors="replace").rstrip("\0 ")


def _complaint(rank: int, text: str, other_rank: int, other_text: str) -> str:
    ours, theirs = (dict(line.partition(": ")[::2] for line in x.splitlines()) for x in (text, other_text))
    if _REFUSAL in theirs:
        return f"rank {other_rank} refused its arguments: {theirs[_REFUSAL]}"
    if not theirs:
        return (
            f"the ranks' calls disagree: rank {other_rank} repeats an earlier one, but rank {rank} has {ours}"
        )
    differences = "; ".join(
        f"{name} is {ours.get(name, 'not given')} on rank {rank} and "
        f"{theirs.get(name, 'not given')} on rank {other_rank}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    )
    return f"the ranks' calls disagree: {differences}"
