"""Masks that hide each key from up to two intervals of queries."""

import pytest
import torch

from foveal.masks import ColumnMask
from support import reference
from support.accuracy import assert_identical
from support.backends import CPU
from support.cases import check, check_same, run
from support.features import COLUMNS, D64, D128_DETERMINISTIC, column_mask, on_kernels, visible_between
from support.strides import GRID_STRIDES

each_tiling = on_kernels(COLUMNS)
each_backward = on_kernels(
    COLUMNS, cpu=[CPU.but(deterministic=True)], where=lambda backend: backend in (D64, D128_DETERMINISTIC)
)
one_tiling = on_kernels(COLUMNS, where=lambda backend: backend == D64)

LENGTH = 900


def documents(j, cuts):
    """The first position of each key's document, and its end."""
    cuts = j.new_tensor([0, *cuts, len(j)])
    index = torch.bucketize(j, cuts, right=True)
    return cuts[index - 1], cuts[index]


def window_with_global_keys(j, width, chosen):
    chosen = torch.isin(j, j.new_tensor(chosen))
    return torch.where(chosen, 0, j - width), torch.where(chosen, 2**30, j + width)


# From key positions to the queries that see them. Each has tiles that are hidden, visible and mixed.
STRUCTURES = {
    "documents": lambda j: documents(j, [130, 131, 600]),
    "documents-on-tile-edges": lambda j: documents(j, [128, 384, 768]),
    "causal-documents": lambda j: (j, documents(j, [257, 300, 767])[1]),
    "prefix": lambda j: (torch.where(j < 400, 0, j), j * 0 + LENGTH),
    "window-and-global-keys": lambda j: window_with_global_keys(j, 40, [0, 1, 517]),
    "keys-in-the-middle-unseen": lambda j: (j * 0, torch.where((j >= 250) & (j < 650), 0, LENGTH)),
    "queries-at-both-ends-empty": lambda j: (j * 0 + 270, j * 0 + 600),
    "one-element": lambda j: (j * 0 + 700, torch.where(j == 333, 701, 0)),
    "anti-diagonal": lambda j: (LENGTH - j - 70, LENGTH - j),
}


def structured(backend, name, **options):
    case = backend.case((1, LENGTH), (1, LENGTH), **options)
    return case.but(
        column_mask=visible_between(*STRUCTURES[name](torch.arange(LENGTH, device=backend.device)))
    )


@each_tiling
@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.one_gpu_case_in(3)
def test_structured_masks(backend, name):
    check(structured(backend, name, heads=(2, 1), lse_gradient=True))


@each_tiling
def test_exactly_the_right_keys_are_seen(backend):
    """With equal scores, the LSE counts a row's keys, so one wrong key cannot hide in rounding."""
    for name in STRUCTURES:
        case = structured(backend, name, heads=(1, 1))
        counts = run(case.but(q=torch.zeros_like(case.q)), backward=False)["lse"].exp().round()
        visible = reference.visibility(*reference.layouts(case.q, case.k, {}), 1, case.options)
        assert counts.tolist() == visible.sum(-1).tolist(), name


@each_tiling
@pytest.mark.parametrize("keys_alike", [1, 200])
@pytest.mark.parametrize(("queries", "keys"), [(520, 520), (131, 700), (700, 131), (1, 300), (300, 1)])
@pytest.mark.one_gpu_case_in(4)
def test_random_intervals(backend, queries, keys, keys_alike):
    case = backend.case((2, queries), (2, keys))
    check(case.but(column_mask=column_mask(case, 2, 2, run=keys_alike)))


@each_backward
@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize(
    "mask_heads", [1, 2, 3, 6], ids=["shared", "key-heads", "across-groups", "query-heads"]
)
@pytest.mark.one_gpu_case_in(2)
def test_masks_for_each_head_or_shared(backend, batches, mask_heads):
    case = backend.case((3, 400), (3, 390), heads=(6, 2))
    check(case.but(column_mask=column_mask(case, batches, mask_heads, run=128)))


@each_backward
@pytest.mark.parametrize("corner", ["top_left", "bottom_right"])
@pytest.mark.parametrize(
    "band",
    [{}, {"window": (150, 300)}, {"window": (100, None), "align": [-60, 200]}, {"causal": True, "align": 40}],
    ids=["alone", "window", "diagonals", "causal"],
)
@pytest.mark.one_gpu_case_in(2)
def test_own_causal_corner_and_the_calls_band_apply_together(backend, corner, band):
    case = backend.case((2, 420), (2, 560), seqlens_k=[560, 290], **band)
    check(case.but(column_mask=column_mask(case, run=7, causal=True, align=corner)))


@each_tiling
@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.one_gpu_case_in(2)
def test_positions_count_from_each_sequences_start(backend, layout):
    if layout == "packed":
        case = backend.packed([400, 0, 131, 290], [270, 9, 500, 0], heads=(4, 2))
    else:
        case = backend.case((4, 400), (4, 500), (4, 2), seqlens_q=[400, 0, 131, 9], starts_k=[3, 0, 200, 500])
    check(case.but(column_mask=column_mask(case, 4, 2, run=90)).with_padding(torch.nan))


@each_backward
@pytest.mark.parametrize(
    "bounds",
    [(0, 0, 0, 0), (0, 300, 0, 0), (0, 0, -5, 2**31 - 1), (150, 300, 0, 150), (0, 128, 129, 300)],
    ids=["nothing", "all-by-first", "all-by-second", "all-by-both", "all-but-one-row"],
)
@pytest.mark.one_gpu_case_in(2)
def test_the_same_intervals_for_every_key(backend, bounds):
    case = backend.case((2, 300), (2, 280), lse_gradient=True)
    check(case.but(column_mask=ColumnMask(backend.indices(bounds).expand(1, 1, 280, 4))))


@each_backward
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_any_values_are_a_valid_mask(backend, dtype):
    case = backend.case((2, 300), (2, 400))
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    values = torch.tensor(
        [least, least + 5, -1, 0, 77, 200, 300, 2**29 + 1, most // 2 + 78, most], dtype=dtype
    )
    for keys_alike in (1, 200):
        picks = torch.randint(10, (2, 2, 400 // keys_alike, 4), generator=torch.Generator().manual_seed(1))
        hidden = values[picks].repeat_interleave(keys_alike, 2)
        check(case.but(column_mask=ColumnMask(hidden.to(backend.device))))


@one_tiling
@pytest.mark.parametrize("strides", ["reversed-axes", "misaligned", "every-second-key"])
def test_any_strides(backend, strides):
    case = backend.case((2, 200), (2, 300))
    mask = column_mask(case, 2, 2, run=50)
    check_same(
        case.but(column_mask=mask), case.but(column_mask=ColumnMask(GRID_STRIDES[strides](mask.hidden)))
    )


@one_tiling
def test_a_mask_changed_in_place_is_read_again(backend):
    case = backend.case((1, 400), (1, 400))
    case = case.but(column_mask=column_mask(case, run=128))
    for seed in range(1, 3):
        run(case)
        case.options["column_mask"].hidden.copy_(column_mask(case, run=128, seed=seed).hidden)
        check(case)


@each_tiling
@pytest.mark.parametrize("layout", ["one-head", "grouped", "packed"])
@pytest.mark.one_gpu_case_in(2)
def test_a_few_keys_that_every_query_sees(backend, layout):
    """Their tiles hold most of the backward's work, so a GPU splits them among blocks."""
    length = 4100 if backend.is_gpu else 1200
    if layout == "packed":
        lengths = [length * 2 // 3, 0, length // 3 + 1]
        case = backend.packed(lengths, lengths, heads=(1, 1))
    else:
        case = backend.case((1, length), (1, length), heads=(1, 1) if layout == "one-head" else (2, 1))
    j = torch.arange(length, device=backend.device)
    case = case.but(column_mask=visible_between(*window_with_global_keys(j, 30, [0, 1, 2, 700, length - 1])))
    results = check(case)
    if backend.deterministic:
        assert_identical(run(case), results)


@on_kernels(COLUMNS, cpu=[])
def test_blocks_take_several_tiles_each(backend):
    case = backend.case((3, 1100), (3, 1100), heads=(12, 4))
    check(case.but(column_mask=column_mask(case, 3, 4, run=256)))


@one_tiling
def test_more_tiles_than_a_word_has_bits(backend):
    for queries, keys in ((70, 9000), (9000, 70)):
        case = backend.case((1, queries), (1, keys), heads=(1, 1))
        check(case.but(column_mask=column_mask(case, run=300)))
