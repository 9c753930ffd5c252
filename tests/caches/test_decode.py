"""Few queries against many keys, which are split among blocks or threads and merged again."""

import pytest
import torch

from foveal._attention import _explicit
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, FP32, GPU, GPU_TILINGS, cpu_only, cpu_threads, on
from support.caches import (
    CPU_BF16,
    GPU_BF16,
    GPU_FP32,
    KINDS,
    cached,
    each_kind,
    each_layout,
    on_kinds,
    paged,
)
from support.cases import check, run
from support.features import (
    COLUMNS,
    D64,
    D256,
    DENSE,
    DROPOUT,
    EVERYTHING,
    FP32_KEY_BIAS,
    FULL_BIAS,
    LINEAR_ALIBI,
    SOFTCAP,
    column_mask,
    on_kernels,
    on_pairs,
    with_features,
    with_sinks,
)

LENGTHS = [1500, 0, 1, 63, 700]
LONG = 9000

# Queries and heads. A GPU's tiles have 16, 32, 64 or 128 pairs of a query and a head in its group.
GROUPINGS = [
    (1, (3, 3)),
    (5, (6, 2)),
    (3, (7, 1)),
    (8, (8, 2)),
    (21, (3, 1)),
    (64, (2, 2)),
    (16, (7, 1)),
    (1, (128, 1)),
    (11, (24, 2)),
    (2, (130, 1)),
]


@on(CPU, GPU, GPU_BF16, D256, GPU_FP32)
@pytest.mark.parametrize(("queries", "heads"), GROUPINGS, ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_queries_and_groups(backend, queries, heads):
    check(with_sinks(cached(backend, queries, LENGTHS, heads)))


@cpu_only
def test_every_count_of_rows(backend):
    """The CPU cuts a product's rows into blocks whose sizes go by the instruction set."""
    for heads in range(1, 30):
        check(cached(backend, 1, [70], heads=(heads, 1)))


@on(CPU_BF16)
@pytest.mark.parametrize(
    ("kind", "queries", "heads", "features"),
    [
        ("padded", 1, (1, 1), None),
        ("paged-fp8", 3, (12, 4), None),
        ("paged", 16, (9, 1), None),
        ("padded", 2, (4, 2), EVERYTHING),
    ],
    ids=["one-row", "groups", "wide-group", "features"],
)
def test_threads_that_share_a_sequence_change_no_bit(backend, kind, queries, heads, features):
    case = with_sinks(KINDS[kind](cached(backend, queries, [3000, 0, 300], heads, out_dtype=FP32)))
    case = with_features(case, features) if features else case
    with cpu_threads(1):
        alone = check(case)
    for threads in 2, 7:
        with cpu_threads(threads):
            assert_identical(run(case), alone)


@on(
    CPU.but(dtype=FP16),
    CPU_BF16.but(head_size=192, value_size=128),
    CPU.but(head_size=33, value_size=7),
    *(GPU.but(dtype=BF16, head_size=size) for size in (8, 33, 80)),
    GPU.but(dtype=BF16, head_size=192, value_size=128),
    GPU.but(dtype=BF16, head_size=64, value_size=256),
    GPU_FP32.but(head_size=256),
)
def test_head_sizes(backend):
    check(paged(cached(backend, 2, LENGTHS)))


@each_kind
def test_every_short_length(backend, kind):
    check(KINDS[kind](cached(backend, 2, list(range(270)), heads=(2, 1))))


@each_kind
@pytest.mark.parametrize("window", [None, (0, 0), (63, 0), (2000, 0)], ids=str)
def test_exactly_the_right_keys_are_seen(backend, kind, window):
    """With equal scores, the LSE counts a row's keys, so one that is lost or seen twice cannot hide."""
    lengths = [LONG, 2, 4097, 2048, 1023]
    case = KINDS[kind](cached(backend, 3, lengths, heads=(1, 1), window=window))
    counts = run(case.but(q=torch.zeros_like(case.q)))["lse"].exp().round()
    most = LONG if window is None else window[0] + 1
    assert counts[:, 0].tolist() == [[min(length + i - 2, most) for i in range(3)] for length in lengths]


@on(CPU_BF16.but(head_size=64), GPU_BF16)
@pytest.mark.parametrize("kind", ["padded", "paged"])
def test_huge_scores_pick_one_key_in_any_split(backend, kind):
    case = cached(backend, 16, [LONG], heads=(1, 1), causal=False)
    k = case.k.sign() * 2.0**12
    for chosen in torch.linspace(0, LONG - 1, 64, device=backend.device).long().view(16, 4).T:
        picking = case.but(q=k[:, chosen], k=k).with_padding(torch.nan)
        assert torch.equal(run(KINDS[kind](picking))["out"], case.v[:, chosen])


@on(CPU, GPU_BF16)
def test_one_long_sequence_and_many_empty_lanes(backend):
    case = paged(cached(backend, 1, [40_000], heads=(4, 1)), page_size=256)
    lanes, live = 1100, 1033
    lengths = torch.zeros(lanes, dtype=torch.int32, device=backend.device)
    lengths[live] = 40_000
    table = torch.full_like(case.options["page_table"], -1).repeat(lanes, 1)
    table[live] = case.options["page_table"][0]
    results = run(case.but(q=case.q.repeat(lanes, 1, 1, 1), seqlens_k=lengths, page_table=table))
    Expected(case).check({name: result[live : live + 1] for name, result in results.items()})
    assert not results["out"][lengths == 0].any()
    assert results["lse"][lengths == 0].isneginf().all()


@each_layout
@pytest.mark.parametrize("count", [33, 1100])
def test_many_sequences(backend, kind, count):
    lengths = [index * 37 % 90 for index in range(count)]
    check(KINDS[kind](cached(backend, 1, lengths, heads=(4, 2))))


@each_layout
def test_nothing_is_in_use(backend, kind):
    for queries, lengths, capacity in (1, [0, 0], 900), (1, [0, 0], 0), (0, [5, 9], 9), (1, [], 40):
        check(KINDS[kind](with_sinks(cached(backend, queries, lengths, capacity=capacity))))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"align": "top_left"},
        {"align": [700, 5, -2, 62, 10_000]},
        {"causal": False, "window": (300, 200), "align": 600},
        {"seqlens_q": [4, 2, 0, 1, 3]},
        {"max_seqlen_k": 1},
        {"max_seqlen_k": 2**40},
        {"scale": 0.0},
        {"scale": -0.3},
        {"out_dtype": FP32},
    ],
    ids=str,
)
def test_bands_hints_and_scales(backend, options):
    check(cached(backend, 4, LENGTHS, **options))


@on_pairs([COLUMNS, DENSE, DROPOUT, FULL_BIAS, LINEAR_ALIBI, SOFTCAP], where=lambda backend: backend == D64)
def test_each_feature_across_splits(backend, features):
    for seed in range(3):
        case = paged(cached(backend, 4, [2500, 3, 0, 300], window=(1900, 0) if seed else None))
        check(with_features(case, features, seed).with_padding(torch.nan))


@on_kernels(EVERYTHING, where=lambda backend: not backend.deterministic)
def test_every_feature_in_a_large_tile(backend):
    queries, heads = {64: (16, (7, 1)), 128: (9, (6, 2))}.get(backend.head_size, (5, (7, 1)))
    check(with_features(paged(cached(backend, queries, LENGTHS, heads)), EVERYTHING).with_padding(torch.nan))


@each_kind
@pytest.mark.parametrize("sink", [-torch.inf, 9.0, 1e9])
def test_a_sink_counts_once_however_many_splits_there_are(backend, kind, sink):
    sinks = torch.full((4,), sink, device=backend.device)
    check(KINDS[kind](cached(backend, 1, [LONG, 0, 40], heads=(4, 1), sinks=sinks)))


@on(CPU, GPU, GPU_BF16, GPU_TILINGS[4])
def test_backward_after_a_decode_forward(backend):
    rows = ((3, 4), (3, 3000))
    check(backend.case(*rows, heads=(8, 2), causal=True, lse_gradient=True))
    case = backend.case(*rows, heads=(8, 2), seqlens_k=[3000, 0, 70], seqlens_q=[4, 4, 1], lse_gradient=True)
    check(with_sinks(case).with_padding(torch.nan))


@on(CPU.but(head_size=64), CPU_BF16.but(head_size=64), GPU_BF16)
@pytest.mark.parametrize("key_sign", [1, -1])
def test_equal_huge_scores_share_the_weight_across_splits(backend, key_sign):
    """One float cannot hold both such a score and the log of a split's key count."""
    case = backend.case((2, 2), (2, LONG), heads=(2, 1), seqlens_k=[LONG, 777], causal=True)
    check(case.but(q=torch.full_like(case.q, 2.0**14), k=torch.full_like(case.k, key_sign * 2.0**14)))


@on_kinds("padded", fp32=True)
@pytest.mark.parametrize("slope", [-300, -20, 20, 300])
def test_splits_with_very_different_maxima(backend, kind, slope):
    case = cached(backend, 1, [LONG], heads=(2, 1), capacity=LONG, scale=0.125)
    scores = slope * torch.linspace(0, 1, LONG, device=backend.device)
    # The top is at 0, where plain PyTorch is accurate and so the rule is tight.
    case.q[..., 0], case.k[..., 0] = 8, (scores - scores.max())[:, None]
    check(KINDS[kind](case))


@on_kernels(FP32_KEY_BIAS)
@pytest.mark.parametrize("low", [torch.finfo(FP32).min, -1e9, -torch.inf])
def test_a_very_low_bias_on_whole_rows_and_whole_splits(backend, low):
    case = backend.case((3, 2), (3, LONG), heads=(2, 1), seqlens_k=[LONG, LONG, 5000])
    bias = torch.full((3, 1, 1, LONG), low, device=backend.device)
    bias[1, ..., 4000:4100] = 0
    bias[2, ..., 4999] = 0
    out = check(case.but(bias=bias))["out"]
    assert torch.equal(out[2], case.v[2, 4999].expand_as(out[2]))


@each_layout
@pytest.mark.parametrize("expanded", ["k", "v", "kv"])
def test_heads_with_stride_zero(backend, kind, expanded):
    case = KINDS[kind](with_sinks(cached(backend, 2, LENGTHS, heads=(8, 4))))
    views = {name: getattr(case, name)[:, :, :1].expand(-1, -1, 4, -1) for name in expanded}
    check(case.but(**views))


@each_layout
def test_stride_zero_is_read_as_one_key_head(backend, kind):
    """Equal bits show the same tiles and splits, so each cached byte is read as often."""
    case = KINDS[kind](cached(backend, 2, [LONG, 70], heads=(8, 1)))
    views = {name: getattr(case, name).expand(-1, -1, 8, -1) for name in "kv"}
    assert_identical(run(case.but(**views)), run(case))


@on_kernels(COLUMNS, where=lambda backend: backend == D64)
def test_stride_zero_heads_keep_a_mask_for_each_key_head(backend):
    case = paged(cached(backend, 4, LENGTHS, heads=(4, 2)))
    case = case.but(**{name: getattr(case, name)[:, :, :1].expand(-1, -1, 2, -1) for name in "kv"})
    check(case.but(column_mask=column_mask(case, heads=2)))


@each_kind
def test_results_are_repeatable_whatever_the_workspace_held(backend, kind):
    def after(byte, case):
        workspace = torch.full((1 << 26,), byte, dtype=torch.uint8, device=backend.device)
        out, lse, _ = _explicit.forward(*case.inputs, workspace=workspace, **case.options)
        return {"out": out, "lse": lse}

    for lengths in [index * 97 % 600 for index in range(128)], [3000, *range(15)]:
        case = KINDS[kind](cached(backend, 1, lengths, heads=(4, 1)))
        results = after(0xFF, case)
        Expected(case).check(results)
        assert_identical(results, after(0, case))
