"""Turns ranks that disagree about a call into an error, where their transfers would hang or mix up data.

A rank cannot tell from its own arguments that another has changed its, so every call swaps a record of one
fixed size: a digest, then the text that it stands for. The host reads the records if that is free, or if the
digest is new to it. Otherwise the GPU compares the digests, and nothing synchronises.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from foveal.distributed._link import Link, gather

_TEXT_BYTES = 2040
_REFUSAL = "refusal"
_agreed_digests: set[int] = set()


def agree(link: Link, device: torch.device, facts: Mapping[str, object]) -> None:
    """Raises ValueError unless every rank gives facts that print alike."""
    text = "\n".join(f"{name}: {value}" for name, value in facts.items())
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)
    if digest in _agreed_digests and _reading_synchronises(device):
        record = torch.zeros(1 + _TEXT_BYTES // 8, dtype=torch.int64, device=device)
        record[:1].fill_(digest)
        torch._assert_async(
            (gather(link, record)[:, 0] == digest).all(), "foveal.distributed: the ranks' calls disagree"
        )
        return
    records = gather(link, _record(digest, text).to(device)).cpu()
    for rank, other in enumerate(records[:, 0].tolist()):
        if other != digest:
            raise ValueError(_complaint(link.rank, text, rank, _text_of(records[rank])))
    _agreed_digests.add(digest)


@contextlib.contextmanager
def sharing_refusals(link: Link, device: torch.device) -> Iterator[None]:
    """For the checks before `agree`: an error in the block also ends the other ranks' wait there."""
    try:
        yield
    except Exception as refusal:
        gather(link, _record(0, f"{_REFUSAL}: {refusal}").to(device))
        raise


def _reading_synchronises(device: torch.device) -> bool:
    return device.type != "cpu"


def _record(digest: int, text: str) -> Tensor:
    data = digest.to_bytes(8, "little", signed=True) + text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.int64)


def _text_of(record: Tensor) -> str:
    return bytes(record[1:].view(torch.uint8).tolist()).decode(errors="replace").rstrip("\0 ")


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
