"""Every case, by name. A new group is one more generator in `CASES`."""

import fnmatch
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from foveal._bench.case import Case
from foveal._bench.host import FirstCall, WarmCall
from foveal._bench.memory import PeakMemory
from foveal._bench.patterns import CausalDocuments, PrefixDocuments, SharedQuestions, SinkWindow
from foveal._bench.throughput import Throughput
from foveal._bench.workload import Workload, ragged_lengths

Group = Iterator[tuple[str, Case]]


def dense(batch: int, length: int, heads: int, kv_heads: int, head_size: int, *, causal: bool) -> Workload:
    lengths = (length,) * batch
    return Workload(lengths=lengths, heads=heads, kv_heads=kv_heads, head_size=head_size, causal=causal)


def _named_by_shape(group: str, w: Workload) -> tuple[str, Case]:
    shape = f"b{len(w.lengths)}-s{w.lengths[0]}-h{w.heads}x{w.kv_heads}-d{w.head_size}"
    return f"{group}/{shape}-{'causal' if w.causal else 'full'}", Throughput(w)


def _dense() -> Group:
    tokens, width = 16384, 2048
    for head_size, causal, length in itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384)):
        heads = width // head_size
        yield _named_by_shape(
            "dense", dense(tokens // length, length, heads, heads, head_size, causal=causal)
        )
    yield _named_by_shape("dense", dense(2, 8192, 32, 8, 128, causal=True))
    yield _named_by_shape("dense", dense(256, 197, 12, 12, 64, causal=False))


def _feature() -> Group:
    base = dense(4, 4096, 16, 16, 128, causal=True)
    yield "feature/dropout0.1-causal", Throughput(replace(base, dropout=0.1))
    yield "feature/deterministic-causal", Throughput(replace(base, deterministic=True))
    yield "feature/alibi-causal", Throughput(replace(base, alibi=True))
    yield "feature/dense-bias", Throughput(replace(base, causal=False, bias=True))
    yield "feature/window1024", Throughput(replace(base, lengths=(16384,), window=1024))
    for mean in 256, 2048:
        packed = replace(base, lengths=ragged_lengths(32768, mean), packed=True)
        yield f"feature/varlen-mean{mean}-causal", Throughput(packed)


def _mask() -> Group:
    base, documents = dense(1, 32768, 16, 16, 128, causal=False), ragged_lengths(32768, 4096)
    yield "mask/causal-document", Throughput(replace(base, mask=CausalDocuments(documents)))
    yield "mask/shared-question", Throughput(replace(base, mask=SharedQuestions(documents)))
    yield "mask/sink-window", Throughput(replace(base, mask=SinkWindow(sinks=128, window=1024)))
    yield "mask/prefix-lm-document", Throughput(replace(base, mask=PrefixDocuments(documents)))


def _host() -> Group:
    small, usual = dense(1, 128, 8, 8, 64, causal=True), dense(2, 1024, 16, 16, 128, causal=True)
    yield "host/warm-call", WarmCall(small, requires_grad=False)
    yield "host/warm-call-with-grad", WarmCall(small, requires_grad=True)
    yield "host/first-call-empty-cache", FirstCall(usual, from_disk=False)
    yield "host/first-call-disk-cache", FirstCall(usual, from_disk=True)


def _memory() -> Group:
    for length in 16384, 163840:
        yield f"memory/s{length}", PeakMemory(dense(1, length, 16, 16, 128, causal=True))


def _cpu() -> Group:
    for head_size, causal in itertools.product((64, 128), (False, True)):
        workload = dense(2, 2048, 8, 8, head_size, causal=causal)
        yield _named_by_shape("cpu", replace(workload, dtype=torch.float32, device="cpu"))


CASES: dict[str, Case] = dict(itertools.chain(_dense(), _feature(), _mask(), _host(), _memory(), _cpu()))


def select(patterns: Sequence[str]) -> dict[str, Case]:
    """The cases whose names match a glob pattern, in the order of the patterns."""
    selected: dict[str, Case] = {}
    for pattern in patterns:
        names = [name for name in CASES if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            groups = ", ".join(dict.fromkeys(f"'{name.partition('/')[0]}/*'" for name in CASES))
            raise ValueError(f"no case matches {pattern!r}; try {groups}, or --list to see every name")
        selected |= {name: CASES[name] for name in names}
    return selected
