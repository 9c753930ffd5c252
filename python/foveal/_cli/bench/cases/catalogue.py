"""Every case, by name. A new group is one more generator in `CASES`."""

import fnmatch
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from foveal._cli.bench.cases.case import Case
from foveal._cli.bench.cases.cliffs import cliffs, invariance
from foveal._cli.bench.cases.evoformer import RowMemory, Rows, RowThroughput
from foveal._cli.bench.cases.fp8 import Fp8Forward, Quantising
from foveal._cli.bench.cases.host import FirstCall, LayerStep, WarmCall
from foveal._cli.bench.cases.memory import PeakMemory
from foveal._cli.bench.cases.ring import RingShares, Split
from foveal._cli.bench.cases.serving import Serving
from foveal._cli.bench.cases.softmax import Bandwidth, Scores
from foveal._cli.bench.cases.sustained import Sustained
from foveal._cli.bench.cases.throughput import Throughput
from foveal._cli.bench.workloads.flash_mla import FlashMlaStep
from foveal._cli.bench.workloads.patterns import CausalDocuments, PrefixDocuments, SharedQuestions, SinkWindow
from foveal._cli.bench.workloads.step import Step, decoding
from foveal._cli.bench.workloads.top_k import TopK
from foveal._cli.bench.workloads.variants import DenseBias, Neighbourhood, RandomBlocks, RelativeBias, Tanh
from foveal._cli.bench.workloads.workload import Workload, dense, ragged_lengths

Group = Iterator[tuple[str, Case]]


def _named_by_shape(group: str, w: Workload) -> tuple[str, Case]:
    length = f"{w.lengths[0]}x{w.key_length}" if w.key_length else w.lengths[0]
    size = f"{w.head_size}x{w.value_size}" if w.value_size else w.head_size
    shape = f"b{len(w.lengths)}-s{length}-h{w.heads}x{w.kv_heads}-d{size}"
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


def _as_in_training() -> Group:
    for batch, length, heads, size in (4, 4096, 16, 128), (4, 4096, 32, 64), (16, 1024, 16, 128):
        yield _named_by_shape(
            "peaked", replace(dense(batch, length, heads, heads, size, causal=True), peaked=True)
        )
    for workload in dense(2, 8192, 32, 8, 128, causal=True), dense(4, 4096, 32, 32, 64, causal=True):
        yield _named_by_shape("sustained", workload)[0], Sustained(workload)


def _shape() -> Group:
    """Shapes that no tile was made for."""
    head_sizes = [dense(4, 4096, 16, 16, size, causal=size != 72) for size in (32, 72, 80, 96, 160)]
    latent = replace(dense(4, 4096, 16, 16, 192, causal=True), value_size=128)
    crossed = [
        replace(dense(batch, queries, heads, heads, size, causal=False), key_length=keys)
        for batch, queries, keys, heads, size in (
            (8, 4096, 77, 10, 64),
            (16, 448, 1500, 20, 64),
            (8, 64, 4096, 16, 128),
            (1, 16384, 512, 24, 128),
        )
    ]
    alone = [
        dense(1, length, 32, kv_heads, size, causal=True)
        for length in (512, 1024, 2048)
        for kv_heads, size in ((32, 64), (8, 128))
    ]
    short = [dense(16384 // length, length, 12, 12, 64, causal=False) for length in (128, 512)]
    odd = [dense(16, 1025, 16, 16, 64, causal=False), dense(4, 3001, 16, 16, 128, causal=True)]
    for workload in *head_sizes, latent, *crossed, *alone, *short, *odd:
        yield _named_by_shape("shape", workload)


def _fp32() -> Group:
    for head_size, causal in itertools.product((64, 128, 256), (False, True)):
        heads = 2048 // head_size
        workload = dense(4, 2048, heads, heads, head_size, causal=causal)
        yield _named_by_shape("fp32", replace(workload, dtype=torch.float32))


def _feature() -> Group:
    base = dense(4, 4096, 16, 16, 128, causal=True)
    yield "feature/dropout0.1-causal", Throughput(replace(base, dropout=0.1))
    yield "feature/deterministic-causal", Throughput(replace(base, deterministic=True))
    yield "feature/alibi-causal", Throughput(replace(base, alibi=True))
    yield "feature/dense-bias", Throughput(replace(base, causal=False, variant=DenseBias()))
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


def _flex() -> Group:
    base = dense(1, 16384, 16, 16, 128, causal=False)
    yield "flex/neighbourhood-17x17", Throughput(replace(base, variant=Neighbourhood(17)))
    for size in 128, 64:
        yield f"flex/blocks{size}-top-eighth", Throughput(replace(base, variant=RandomBlocks(size, 8)))
    for name, variant in (
        ("relative-bias", RelativeBias(128)),
        ("learned-relative-bias", RelativeBias(128, learned=True)),
        ("tanh", Tanh(30.0)),
    ):
        yield f"flex/{name}-causal", Throughput(replace(base, causal=True, variant=variant))


def _fp8() -> Group:
    for batch, length, heads, size, causal in (
        (4, 4096, 16, 128, True),
        (1, 16384, 16, 128, True),
        (1, 32768, 16, 128, False),
        (1, 16384, 8, 256, False),
        (1, 16384, 32, 64, False),
    ):
        name = f"b{batch}-s{length}-h{heads}-d{size}-{'causal' if causal else 'full'}"
        shapes = dense(batch, length, heads, heads, size, causal=causal)
        yield f"fp8/{name}", Fp8Forward(shapes)
        yield f"quantise/{name}", Quantising(shapes, attends=False)
        yield f"quantise/{name}-and-attend", Quantising(shapes, attends=True)


def _paged_and_ragged(batch: int) -> Step:
    return replace(decoding(ragged_lengths(batch * 3000, 3000 - 16)), page_size=16)


def _named_by_cache(batch: int, length: int, kv_heads: int = 8) -> tuple[str, Step]:
    step = replace(decoding([length] * batch), kv_heads=kv_heads)
    return f"b{batch}-n{length}-h{step.heads}x{kv_heads}", step


def _decode() -> Group:
    sizes = (
        (1, 2048),
        (1, 32768),
        (1, 131072),
        (8, 8192),
        (64, 2048),
        (64, 8192),
        (32, 8192, 1),
        (16, 4096, 32),
    )
    steps = dict(_named_by_cache(*size) for size in sizes)
    large, small = "b64-n8192-h32x8", "b8-n8192-h32x8"
    steps[f"{large}-fp8"] = replace(steps[large], fp8=True)
    steps[f"{small}-4-queries"] = replace(steps[small], queries=(4,) * 8)
    steps[f"{small}-batch-invariant"] = replace(steps[small], batch_invariant=True)
    steps["paged16-ragged-b64"] = paged = _paged_and_ragged(64)
    lanes = decoding([length if lane == 0 else 0 for length in paged.lengths for lane in range(8)])
    steps["paged16-ragged-b64-of-512"] = replace(lanes, page_size=16)
    for name, step in steps.items():
        yield f"decode/{name}", Serving(step)


def _prefill() -> Group:
    prompts = Step(queries=(4096,) * 4, lengths=(4096,) * 4, heads=16, kv_heads=16)
    yield "prefill/contiguous", Serving(prompts, "TFLOP/s")
    yield "prefill/paged16", Serving(replace(prompts, page_size=16), "TFLOP/s")


def _mixed() -> Group:
    prompts, decode = Step(queries=(1536, 512), lengths=(4096, 512), page_size=16), _paged_and_ragged(64)
    both = replace(
        prompts, queries=prompts.queries + decode.queries, lengths=prompts.lengths + decode.lengths
    )
    for name, step in {"prefill-alone": prompts, "decode-alone": decode, "together": both}.items():
        yield f"mixed/{name}", Serving(step, "µs")


def _wide() -> Group:
    for kv_heads, head_size in (2, 512), (8, 320):
        yield _named_by_shape("wide", dense(2, 8192, 8, kv_heads, head_size, causal=True))


def _latent_step(batch: int, length: int, heads: int, queries: int) -> Step:
    lengths = (length,) * batch
    return Step(
        queries=(queries,) * batch, lengths=lengths, heads=heads, kv_heads=1, head_size=576, latent=512
    )


def _latent() -> Group:
    for batch, length, heads, queries, unit in (
        (128, 4096, 128, 1, "TFLOP/s"),
        (64, 8192, 128, 2, "TFLOP/s"),
        (128, 4096, 16, 1, "GB/s"),
    ):
        step = replace(_latent_step(batch, length, heads, queries), page_size=64)
        yield f"latent/b{batch}-n{length}-h{heads}-q{queries}", Serving(step, unit)


def _top_k() -> Group:
    top_k = TopK(2048, causal=False)
    yield "topk/prefill-h128", Serving(replace(_latent_step(1, 8192, 128, 4096), top_k=top_k), "TFLOP/s")
    training = dense(1, 8192, 64, 1, 576, causal=False)
    yield "topk/train-h64", Throughput(replace(training, latent=512, top_k=top_k))
    decode = FlashMlaStep(queries=(2,) * 128, lengths=(8192,) * 128, heads=128, top_k=top_k)
    yield "topk/decode-fp8-h128", Serving(decode, "TFLOP/s")


def _evo() -> Group:
    triangles = [Rows(length, length) for length in (256, 300, 384, 768)]
    for w in *triangles, Rows(512, 384, heads=8), Rows(3000, 3000):
        yield f"evo/n{w.rows}-l{w.length}-h{w.heads}-d{w.head_size}", RowThroughput(w)


def _softmax() -> Group:
    for shape in (
        (64, 16, 512, 512),
        (4, 16, 2048, 2048),
        (8, 16, 1000, 1001),
        (1, 16, 2048, 8192),
        (1, 8, 1024, 32768),
    ):
        yield f"softmax/{'x'.join(map(str, shape))}", Bandwidth(Scores(shape))


def _ring() -> Group:
    yield (
        "ring/8-ranks-s262144-h8x2-d128-causal",
        RingShares(Split(dense(1, 262144, 8, 2, 128, causal=True), 8)),
    )


def _host() -> Group:
    small, usual = dense(1, 128, 8, 8, 64, causal=True), dense(2, 1024, 16, 16, 128, causal=True)
    yield "host/warm-call", WarmCall(small, requires_grad=False)
    yield "host/warm-call-with-grad", WarmCall(small, requires_grad=True)
    yield (
        "host/warm-call-with-function",
        WarmCall(replace(small, variant=RelativeBias(128)), requires_grad=False),
    )
    yield "host/layer-step", LayerStep(replace(decoding([128] * 8), page_size=16, always_packed=True))
    yield "host/first-call-empty-cache", FirstCall(usual, from_disk=False)
    yield "host/first-call-disk-cache", FirstCall(usual, from_disk=True)
    yield (
        "host/first-call-with-function",
        FirstCall(replace(usual, variant=RelativeBias(128)), from_disk=False),
    )


def _memory() -> Group:
    for length in 16384, 163840:
        yield f"memory/s{length}", PeakMemory(dense(1, length, 16, 16, 128, causal=True))
    for length in 384, 768:
        yield f"memory/evo-l{length}", RowMemory(Rows(length, length))


def _cpu() -> Group:
    for head_size, causal in itertools.product((64, 128), (False, True)):
        workload = dense(2, 2048, 8, 8, head_size, causal=causal)
        yield _named_by_shape("cpu", replace(workload, dtype=torch.float32, device="cpu"))
    steps = dict([_named_by_cache(1, 16384), _named_by_cache(8, 2048)])
    steps["paged16-ragged-b8"] = _paged_and_ragged(8)
    for name, step in steps.items():
        yield f"cpu/decode-{name}", Serving(replace(step, dtype=torch.float32, device="cpu"))
    yield "cpu/softmax-2x8x512x512", Bandwidth(Scores((2, 8, 512, 512), torch.float32, "cpu"))


CASES: dict[str, Case] = dict(
    itertools.chain(
        _dense(),
        _as_in_training(),
        _shape(),
        _fp32(),
        _feature(),
        _mask(),
        _flex(),
        _fp8(),
        _decode(),
        _prefill(),
        _mixed(),
        _wide(),
        _latent(),
        _top_k(),
        cliffs(),
        invariance(),
        _evo(),
        _softmax(),
        _ring(),
        _host(),
        _memory(),
        _cpu(),
    )
)


def select(patterns: Sequence[str], cases: Mapping[str, Case] = CASES) -> dict[str, Case]:
    """The cases whose names match a glob pattern, in the order of the patterns."""
    selected: dict[str, Case] = {}
    for pattern in patterns:
        names = [name for name in cases if fnmatch.fnmatchcase(name, pattern)]
        if not names:
            groups = ", ".join(dict.fromkeys(f"'{name.partition('/')[0]}/*'" for name in cases))
            raise ValueError(f"no case matches {pattern!r}; try {groups}, or --list to see every name")
        selected |= {name: cases[name] for name in names}
    return selected
