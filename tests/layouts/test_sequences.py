"""Where sequences live: packed, padded, left-padded, with gaps, and the padding between them."""

import random

import pytest
import torch

from support import reference
from support.accuracy import Expected, assert_identical
from support.backends import GPU_TILINGS, boundaries, each_backward, each_tiling, on
from support.cases import check, check_same, differentiate, repeatable, run

# Query rows, key rows and options.
LAYOUTS = {
    "packed": (
        (526,),
        (656,),
        {"cu_seqlens_q": [0, 130, 131, 326, 526], "cu_seqlens_k": [0, 70, 327, 328, 656]},
    ),
    "packed-with-margins": (
        (500,),
        (520,),
        {"cu_seqlens_q": [7, 140, 141, 333], "cu_seqlens_k": [150, 180, 380, 515]},
    ),
    "padded": ((4, 260), (4, 300), {"seqlens_q": [260, 1, 129, 0], "seqlens_k": [33, 300, 192, 47]}),
    "padded-queries": ((3, 260), (3, 200), {"seqlens_q": [100, 260, 65]}),
    "padded-keys": ((4, 128), (4, 128), {"seqlens_k": [32, 64, 96, 47]}),
    "left-padded": ((4, 150), (4, 300), {"starts_k": [0, 1, 131, 300]}),
    "padded-on-both-ends": ((3, 150), (3, 400), {"starts_k": [3, 200, 129], "seqlens_k": [197, 200, 1]}),
    "gaps": (
        (600,),
        (700,),
        {
            "cu_seqlens_q": [0, 200, 210, 600],
            "seqlens_q": [131, 10, 200],
            "cu_seqlens_k": [5, 300, 450, 700],
            "seqlens_k": [100, 129, 249],
        },
    ),
    "packed-and-left-padded": (
        (300,),
        (500,),
        {"cu_seqlens_q": [0, 100, 150, 300], "cu_seqlens_k": [0, 200, 230, 500], "starts_k": [67, 30, 1]},
    ),
    "packed-queries-padded-keys": (
        (333,),
        (3, 280),
        {"cu_seqlens_q": [0, 1, 200, 330], "seqlens_k": [280, 150, 9]},
    ),
    "packed-queries-dense-keys": ((333,), (3, 140), {"cu_seqlens_q": [0, 1, 200, 333]}),
    "padded-queries-packed-keys": (
        (3, 140),
        (450,),
        {"seqlens_q": [140, 3, 70], "cu_seqlens_k": [0, 129, 400, 449]},
    ),
    "dense-queries-packed-keys": ((3, 140), (450,), {"cu_seqlens_k": [0, 129, 400, 450]}),
}
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "top-left": {"causal": True, "align": "top_left"},
    "window": {"window": (50, 10)},
}

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def laid_out(backend, layout, heads=(2, 2), **options):
    query_rows, key_rows, indices = LAYOUTS[layout]
    return backend.case(query_rows, key_rows, heads, **indices, **options)


def with_indices(case, convert):
    indices = {name: value for name, value in case.options.items() if isinstance(value, torch.Tensor)}
    return case.but(**{name: convert(value) for name, value in indices.items()})


@each_backward
@each_layout
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.one_gpu_case_in(2)
def test_layouts(backend, layout, mask):
    check(laid_out(backend, layout, heads=(4, 2) if mask == "causal" else (2, 2), **MASKS[mask]))


@each_tiling
@each_layout
@pytest.mark.one_gpu_case_in(2)
def test_nan_in_padding_changes_nothing(backend, layout):
    case = laid_out(backend, layout, lse_gradient=True)
    check_same(case.with_padding(0), case.with_padding(torch.nan))


@each_backward
@pytest.mark.parametrize("value", [torch.inf, -6e4])
@pytest.mark.parametrize("layout", ["padded", "padded-on-both-ends", "gaps"])
@pytest.mark.one_gpu_case_in(2)
def test_large_values_in_padding_change_nothing(backend, layout, value):
    case = laid_out(backend, layout, heads=(4, 1), causal=True)
    check_same(case.with_padding(0), case.with_padding(value))


@each_tiling
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.one_gpu_case_in(2)
def test_nan_in_other_sequences_changes_nothing(backend, packed, causal):
    if packed:
        case = backend.packed([70, 331, 800], [90, 150, 200], causal=causal)
        queries, keys = slice(70, 401), slice(90, 240)
        alone = {"cu_seqlens_q": backend.indices([0, 331]), "cu_seqlens_k": backend.indices([0, 150])}
    else:
        case = backend.case((3, 331), (3, 350), causal=causal)
        queries = keys = slice(1, 2)
        alone = {}
    rows = {"q": queries, "k": keys, "v": keys, "grad_out": queries}
    middle = {name: getattr(case, name)[kept] for name, kept in rows.items()}
    poisoned = {name: torch.full_like(getattr(case, name), torch.nan) for name in rows}
    for name, kept in rows.items():
        poisoned[name][kept] = middle[name]

    results = run(case.but(**poisoned))
    lse_rows = (slice(None), queries) if packed else queries
    result_rows = {"out": queries, "lse": lse_rows, "dq": queries, "dk": keys, "dv": keys}
    Expected(case.but(**middle, **alone)).check({name: results[name][at] for name, at in result_rows.items()})


@each_backward
def test_unused_tail_of_a_pack_after_nan_buffers_were_freed(backend):
    cuts = [0, 144, 432, 944]
    case = backend.case((946,), (946,), cu_seqlens_q=cuts, cu_seqlens_k=cuts, causal=True)
    freed = [torch.full_like(case.q, torch.nan, dtype=dtype) for dtype in (case.q.dtype, torch.float32) * 8]
    del freed
    results = differentiate(case)
    Expected(case).check(results)
    for name in ("out", "dq", "dk", "dv"):
        assert not results[name][944:].any(), name


@each_tiling
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ([0, 0, 1023], [0, 1, 2045]),
        ([5, 0, 0, 200, 0], [0, 0, 130, 9, 0]),
        ([0, 0], [3, 140]),
        ([140, 3], [0, 0]),
    ],
    ids=str,
)
@pytest.mark.one_gpu_case_in(2)
def test_empty_sequences_in_a_pack(backend, queries, keys):
    check(backend.packed(queries, keys, heads=(1, 1), causal=True))


@each_backward
def test_every_sequence_is_empty(backend):
    check(backend.case((2, 150), (2, 150), seqlens_q=[0, 0], seqlens_k=[0, 0]).with_padding(torch.nan))
    check(backend.case((300,), (300,), cu_seqlens_q=[0, 0], cu_seqlens_k=[300, 300]).with_padding(torch.nan))


@each_backward
@pytest.mark.parametrize("count", [31, 33, 1100])
def test_many_short_sequences(backend, count):
    lengths = random.Random(count)
    queries, keys = ([lengths.randrange(20) for _ in range(count)] for _ in "qk")
    check(backend.packed(queries, keys, heads=(2, 1), causal=True))


@on(*GPU_TILINGS)
@pytest.mark.parametrize("mask", ["full", "causal", "window"])
@pytest.mark.one_gpu_case_in(2)
def test_ragged_batch_with_more_tiles_than_sms(backend, mask):
    lengths = [1100, 17, 0, 640, 1025, 900]
    check(
        backend.packed(lengths, lengths, heads=(12, 4) if backend.head_size < 256 else (8, 2), **MASKS[mask])
    )


@each_backward
@pytest.mark.parametrize("layout", ["gaps", "padded-on-both-ends"])
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda indices: indices.long(), id="int64"),
        pytest.param(lambda indices: torch.stack([indices - 99, indices], 1)[:, 1], id="strided"),
        pytest.param(lambda indices: torch.stack([indices.long()] * 3, 1)[:, 2], id="strided-int64"),
        pytest.param(lambda indices: indices.long() if len(indices) == 3 else indices, id="mixed"),
    ],
)
@pytest.mark.one_gpu_case_in(2)
def test_index_tensor_forms(backend, layout, convert):
    case = laid_out(backend, layout, causal=True, align=[5, -3, 40])
    check_same(case, with_indices(case, convert))


def test_expanded_lengths(backend):
    case = backend.case((3, 150), (3, 200), seqlens_q=[70] * 3, seqlens_k=[131] * 3)
    check_same(case, with_indices(case, lambda indices: indices[:1].expand(3)))


@each_backward
@pytest.mark.parametrize("hints", [(400, 530), (1, 1), (0, 0), (64, 10**6), (2**40, 100), (None, 7)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_length_hints_never_change_the_answer(backend, hints):
    hinted = {"causal": True, "max_seqlen_q": hints[0], "max_seqlen_k": hints[1]}
    check(backend.packed([400, 3, 150], [530, 70, 150], **hinted))
    check(backend.case((2, 400), (2, 530), seqlens_k=[530, 200], **hinted))


@pytest.mark.parametrize(
    ("starts", "lengths"),
    [
        ([0, 0, 0, 300], [300, 131, 1]),
        ([200, 100, 0, 300], [100, 100, 100]),
        ([10, 150, 90, 0], [200, 150, 70]),
    ],
    ids=["shared-prefix", "reversed", "overlapping"],
)
def test_forward_takes_key_sequences_in_any_order(backend, starts, lengths):
    case = backend.case(
        (220,),
        (300,),
        cu_seqlens_q=boundaries([140, 10, 70]),
        cu_seqlens_k=starts,
        seqlens_k=lengths,
        causal=True,
    )
    check(case, backward=False)


@each_backward
def test_one_packed_sequence_is_a_batch_of_one(backend):
    dense = backend.case((1, 200), (1, 300), causal=True)
    packed = run(backend.packed([200], [300], causal=True))
    Expected(dense).check({name: tensor[None] for name, tensor in packed.items()})


@each_backward
def test_gradient_of_an_empty_rows_lse_is_ignored(backend):
    """The LSE of an empty row is -inf, so what flows back into it is often NaN."""
    case = backend.case((2, 200), (2, 90), causal=True, seqlens_k=[90, 0], lse_gradient=True)
    empty = reference.rows_as_lse(Expected(case).targets["lse"].empty)
    results = run(case.but(grad_lse=case.grad_lse.masked_fill(empty, torch.nan)))
    Expected(case).check(results)
    assert_identical(results, run(case), repeatable(case))
