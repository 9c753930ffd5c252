"""A warm call only enqueues work on the caller's stream, so it can be captured in a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import each_gpu_backward
from support.caches import KINDS, cached, on_kinds
from support.cases import FORWARD, differentiate, run
from support.features import (
    COLUMNS,
    D64,
    DROPOUT,
    EVERYTHING,
    column_mask,
    dropout_revealed,
    kept_by,
    on_kernels,
    on_pairs,
    with_features,
    with_sinks,
)
from support.strides import STRIDES

CYCLES_PER_MILLISECOND = 2_000_000

each_kind = pytest.mark.parametrize("kind", ["dense", "packed", "copied"])


def case_of_kind(backend, kind):
    if kind == "packed":
        return backend.packed([900, 0, 277], [950, 9, 300], heads=(4, 2), causal=True, lse_gradient=True)
    case = backend.case((2, 400), (2, 500), heads=(4, 2), causal=True)
    return case.but(v=STRIDES["misaligned"](case.v)) if kind == "copied" else case


def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def forward(case):
    return dict(zip(FORWARD, foveal.attention(*case.inputs, return_lse=True, **case.options), strict=True))


def captured(case, call=differentiate):
    with torch.cuda.stream(side_stream()):
        call(case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(case)
    return graph, results


@each_gpu_backward
@each_kind
def test_runs_on_the_callers_stream(backend, kind):
    case = case_of_kind(backend, kind)
    with torch.cuda.stream(side_stream()):
        # The first round loads kernels and fills the allocator, which would outlast the delay.
        for milliseconds in (0, 50):
            torch.cuda.synchronize()
            torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)
            for tensor in (case.q, case.v, case.grad_out):
                tensor.neg_()
            if kind == "packed":
                case.options["cu_seqlens_q"][1:3] -= 70
            results = run(case)
    torch.cuda.synchronize()
    Expected(case).check(results)


@each_gpu_backward
def test_a_warm_call_never_waits_for_the_gpu(backend):
    cases = [case_of_kind(backend, kind) for kind in ("dense", "packed", "copied")]
    for case in cases:
        differentiate(case)
    torch.cuda._sleep(500 * CYCLES_PER_MILLISECOND)
    awake = torch.cuda.Event()
    awake.record()
    for case in cases:
        differentiate(case)
    assert not awake.query()


@each_gpu_backward
def test_calls_on_several_streams_share_no_state(backend):
    cases = [
        backend.packed([900, 130 * seed, 300], [900, 70, 500], heads=(8, 8), seed=seed) for seed in range(3)
    ]
    run(cases[0])
    streams = [side_stream() for _ in cases]
    results = []
    for case, stream in list(zip(cases, streams, strict=True)) * 2:
        with torch.cuda.stream(stream):
            results.append(run(case))
    torch.cuda.synchronize()
    for case, result in zip(cases * 2, results, strict=True):
        Expected(case).check(result)


@each_gpu_backward
@each_kind
def test_graph_replays_read_new_values(backend, kind):
    case = case_of_kind(backend, kind)
    graph, results = captured(case)
    for _ in range(3):
        for tensor in (*case.inputs, case.grad_out):
            tensor.copy_(tensor.roll(1, -3))
        for tensor in results.values():
            tensor.fill_(torch.nan)
        graph.replay()
        Expected(case).check(results)


@each_gpu_backward
@pytest.mark.parametrize(
    ("rows", "replays"),
    [
        pytest.param(
            (1200,),
            [
                {"cu_seqlens_q": [0, 10, 20, 30], "cu_seqlens_k": [0, 10, 20, 30]},
                {"cu_seqlens_q": [0, 690, 690, 1200], "cu_seqlens_k": [0, 600, 650, 1200]},
                {"cu_seqlens_q": [0, 0, 0, 0], "cu_seqlens_k": [0, 0, 0, 0]},
                {"cu_seqlens_q": [0, 129, 400, 555], "cu_seqlens_k": [0, 300, 301, 690]},
            ],
            id="packed",
        ),
        pytest.param(
            (3, 400),
            [
                {"seqlens_q": [1, 2, 3], "seqlens_k": [3, 2, 1], "starts_k": [0, 0, 0], "align": [0, 0, 0]},
                {
                    "seqlens_q": [400, 0, 131],
                    "seqlens_k": [400, 70, 200],
                    "starts_k": [0, 9, 200],
                    "align": [0, 5, 70],
                },
                {
                    "seqlens_q": [9, 400, 260],
                    "seqlens_k": [0, 300, 399],
                    "starts_k": [400, 3, 1],
                    "align": [1, -99, 9],
                },
            ],
            id="padded",
        ),
    ],
)
@pytest.mark.parametrize("hint", [None, 10])
def test_graph_replays_read_new_lengths(backend, rows, replays, hint):
    """The graph is captured with the shortest lengths, and with any hints that suit only those."""
    case = backend.case(
        rows, rows, heads=(4, 2), causal=True, max_seqlen_q=hint, max_seqlen_k=hint, **replays[0]
    )
    graph, results = captured(case)
    for indices in replays:
        for name, values in indices.items():
            case.options[name].copy_(backend.indices(values))
        graph.replay()
        Expected(case).check(results)


each_cache = on_kinds("padded", "paged", "paged-fp8", cpu=False)


@each_cache
@pytest.mark.parametrize("mixed", [False, True], ids=["decode", "mixed"])
def test_one_graph_serves_any_cache_lengths(backend, kind, mixed):
    steps = [
        ([1, 1, 1, 97], [1, 1, 1, 97]),
        ([70, 0, 29, 1], [6000, 0, 29, 4100]),
        ([25, 25, 25, 25], [0, 0, 0, 0]),
        ([1, 82, 1, 16], [6000, 6000, 5999, 130]),
    ]
    cases = [
        KINDS[kind](cached(backend, queries if mixed else 1, lengths, capacity=6000, seed=seed))
        for seed, (queries, lengths) in enumerate(steps)
    ]
    case = KINDS[kind](cached(backend, steps[0][0] if mixed else 1, steps[0][1], capacity=6000))
    graph, results = captured(case, forward)
    for step in cases:
        for held, new in zip(case.tensors(), step.tensors(), strict=True):
            held.copy_(new)
        for tensor in results.values():
            tensor.fill_(torch.nan)
        graph.replay()
        Expected(step).check(results)


@each_cache
def test_a_warm_call_on_a_cache_keeps_to_the_callers_stream_and_never_waits(backend, kind):
    case = KINDS[kind](cached(backend, [1, 70, 3], [3000, 200, 40]))
    if "fp8" in kind:
        case = case.but(k_scale=0.02)
    with torch.cuda.stream(side_stream()):
        forward(case)
        torch.cuda._sleep(200 * CYCLES_PER_MILLISECOND)
        awake = torch.cuda.Event()
        awake.record()
        case.q.neg_()
        case.options["seqlens_k"].sub_(9)
        results = forward(case)
        assert not awake.query()
    torch.cuda.synchronize()
    Expected(case).check(results)


each_masked_backward = on_pairs([COLUMNS, EVERYTHING], cpu=[], where=lambda backend: backend.head_size == 128)


@each_masked_backward
def test_a_new_mask_each_step_neither_waits_nor_compiles(backend, features):
    """A compile would outlast the delay."""
    cases = [with_features(case_of_kind(backend, "dense"), features, seed) for seed in range(4)]
    steps = [case.but(column_mask=column_mask(case, run=99, seed=9)) for case in cases]
    if features.dropout:
        steps[0], steps[1] = steps[0].but(rng_state=None), steps[1].but(rng_state=(1, 2))
    for case in (*cases, *steps[:2]):
        differentiate(case)
    torch.cuda._sleep(500 * CYCLES_PER_MILLISECOND)
    awake = torch.cuda.Event()
    awake.record()
    results = [differentiate(case) for case in steps]
    assert not awake.query()
    Expected(steps[-1]).check(results[-1])


@each_masked_backward
def test_graph_replays_read_new_masks_biases_and_states(backend, features):
    case = with_sinks(with_features(case_of_kind(backend, "dense"), features))
    graph, results = captured(case)
    for seed in range(1, 3):
        hidden = case.options["column_mask"].hidden
        hidden.copy_(column_mask(case, *hidden.shape[:2], run=128, seed=seed).hidden)
        options = [case.options.get(name) for name in ("mask", "alibi_slopes", "sinks", "rng_state")]
        for tensor in (*case.biases, *(option for option in options if option is not None)):
            tensor.copy_(tensor.roll(1))
        graph.replay()
        Expected(case).check(results)


@on_kernels(DROPOUT, cpu=[], where=lambda backend: backend == D64)
def test_each_graph_replay_draws_a_new_dropout_mask(backend):
    case = dropout_revealed(backend)
    graph, results = captured(case)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(kept_by(results))
        Expected(case, masks[-1]).check(results)
    assert not torch.equal(*masks)


def test_calls_from_several_threads(backend):
    """A new thread has no current CUDA context."""
    cases = [backend.case((2, 100 + seed), (2, 200), causal=True, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(differentiate, cases))
    for case, result in zip(cases, results, strict=True):
        Expected(case).check(result)
