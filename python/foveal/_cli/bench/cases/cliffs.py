"""The `cliff` and `invariant` cases: calls that lie one step from a tuned one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from foveal._cli.bench.cases.neighbours import Neighbours, Side, case_of
from foveal._cli.bench.cases.serving import CASCADE
from foveal._cli.bench.measuring.contenders import OURS
from foveal._cli.bench.workloads.patterns import CausalDocuments
from foveal._cli.bench.workloads.step import Step
from foveal._cli.bench.workloads.variants import CausalFunction, DenseBias, RandomMask
from foveal._cli.bench.workloads.workload import Workload, dense, ragged_lengths

Named = Iterator[tuple[str, Neighbours]]


def cliffs() -> Named:
    for group in (
        _few_queries,
        _prefills,
        _hints_and_lanes,
        _decodes,
        _shared_gpu,
        _masks_and_biases,
        _functions,
    ):
        yield from ((f"cliff/{name}", case) for name, case in group())


def invariance() -> Named:
    """What `batch_invariant` costs."""
    for size in 64, 128, 256:
        prompt = Step(queries=(16384,), lengths=(16384,), heads=16, kv_heads=4, head_size=size)
        yield f"invariant/forward-s16384-d{size}", _changed(prompt, batch_invariant=True)
    for batch, keys in (1, 2048), (1, 32768), (8, 8192), (64, 8192):
        yield f"invariant/decode-b{batch}-n{keys}", _changed(_paged(batch, 1, keys), batch_invariant=True)


def _side(workload: Step | Workload, contender: str = OURS, held_sms: int = 0) -> Side:
    return Side(case_of(workload), contender, held_sms)


def _changed(neighbour: Any, **changes: Any) -> Neighbours:
    return Neighbours(_side(replace(neighbour, **changes)), _side(neighbour))


def _paged(batch: int, queries: int, keys: int) -> Step:
    return Step(queries=(queries,) * batch, lengths=(keys,) * batch, page_size=16)


def _few_queries() -> Named:
    for batch, keys in (1, 131072), (64, 8192):
        yield f"17-queries-b{batch}-n{keys}", _changed(_paged(batch, 16, keys), queries=(17,) * batch)
    for queries, heads, kv_heads, size in (32, 8, 1, 128), (256, 4, 4, 64):
        cross = replace(dense(1, queries, heads, kv_heads, size, causal=False), key_length=131072)
        yield (
            f"s{queries}x131072-h{heads}x{kv_heads}-d{size}",
            Neighbours(_side(cross), _side(cross, "flash")),
        )
    for tokens in 16, 64:
        yield f"tree-of-{tokens}", _changed(_paged(8, 1, 8192), queries=(tokens,) * 8, tree=True)
    yield "tree-of-64-by-level", _changed(replace(_paged(8, 64, 8192), tree=True), by_level=True)


def _prefills() -> Named:
    prompt = _paged(1, 4096, 4096)
    yield "prefill-pages-of-1", _changed(prompt, page_size=1)
    yield "prefill-fp8", _changed(prompt, fp8=True)
    yield "prefill-pages-of-16", _changed(replace(prompt, page_size=None), page_size=16)


def _hints_and_lanes() -> Named:
    def chunk_among(lanes: int) -> Side:
        idle = (0,) * (lanes - 1)
        return _side(Step(queries=(512, *idle), lengths=(32768, *idle), page_size=16))

    yield "chunk-among-512-lanes", Neighbours(chunk_among(512), chunk_among(511))
    yield "no-hint", _changed(replace(_paged(64, 16, 8192), always_packed=True), hint=0)
    packed = replace(dense(16, 2048, 32, 8, 128, causal=True), packed=True)
    yield "hint-of-1", _changed(packed, hint=1)
    yield "40000-empty-sequences", _changed(packed, lengths=packed.lengths + (0,) * 40000)
    yield "sequences-of-4", _changed(replace(packed, lengths=(128,) * 512), lengths=(4,) * 16384)


def _decodes() -> Named:
    def beside_cudnn(step: Step, plain: Step) -> Neighbours:
        plain = replace(plain, page_size=None, sinks=False, window=None)
        return Neighbours(_side(step), _side(plain, "cudnn"))

    yield "decode-16-keys", Neighbours(_side(_paged(16384, 1, 16)), _side(_paged(64, 1, 4096)))
    usual = _paged(64, 1, 8192)
    sinks = replace(usual, heads=64, head_size=64, sinks=True)
    yield "decode-sinks", beside_cudnn(sinks, sinks)
    window = replace(sinks, queries=(1,) * 256, lengths=(8192,) * 256, window=128)
    yield "decode-sinks-window128", beside_cudnn(window, replace(window, lengths=(128,) * 256))
    one_key_head = replace(usual, heads=128, kv_heads=1)
    yield "decode-h128x1", beside_cudnn(one_key_head, one_key_head)
    yield "decode-token-scales", _changed(replace(usual, fp8=True), token_scales=True)
    yield "decode-d100", replace(_changed(usual, head_size=100), per_byte=True)
    shared = replace(_paged(64, 1, 16384 + 256), shared_pages=16384 // 16)
    yield "decode-shared-prefix", Neighbours(_side(shared, CASCADE), _side(shared))


def _shared_gpu() -> Named:
    full = dense(4, 4096, 32, 8, 128, causal=False)
    yield "4-sms-held", Neighbours(_side(full, held_sms=4), _side(full))


def _masks_and_biases() -> Named:
    plain = dense(4, 4096, 16, 16, 128, causal=False)
    biased = replace(plain, variant=DenseBias())
    yield "bias-learned", _changed(biased, variant=DenseBias(learned=True))
    yield "bias-s4095", _changed(biased, lengths=(4095,) * 4)
    yield "bias-fp32", _changed(biased, variant=DenseBias(fp32=True))
    yield "bias-heads-last", _changed(biased, variant=DenseBias("QKH"))
    yield "key-bias", _changed(plain, variant=DenseBias("HK"))
    yield "random-mask", _changed(plain, variant=RandomMask(by_query=True))
    yield "random-key-mask", _changed(plain, variant=RandomMask(by_query=False))


def _functions() -> Named:
    yield (
        "causal-function",
        _changed(dense(1, 16384, 16, 16, 128, causal=True), causal=False, variant=CausalFunction()),
    )
    documents = CausalDocuments(ragged_lengths(32768, 4096))
    built_in = replace(dense(1, 32768, 16, 16, 128, causal=False), mask=documents)
    yield "document-function", _changed(built_in, mask=None, variant=CausalFunction(documents))
