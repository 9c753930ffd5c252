"""Keys that no query's window or causal edge lets it see are padding: engines recycle their memory."""

import math

import pytest
import torch

from support import reference
from support.accuracy import Expected, assert_identical
from support.backends import each_tiling
from support.caches import KINDS, cached, on_kinds, paged
from support.cases import check, repeatable, run

# Few enough to be decoded, and enough for one tile of queries or several.
each_query_count = pytest.mark.parametrize("queries", [1, 5, 40, 300])
each_cache = on_kinds("padded", "paged", "fp8", "paged-fp8", fp32=True)

# For keys of 1008, 777 and 333. The edges fall in the middle of tiles and pages.
BANDS = {
    "behind": {"causal": True, "window": (101, None)},
    "one-key": {"causal": True, "window": (0, None)},
    "ahead": {"causal": True, "align": "top_left"},
    "both-sides": {"causal": False, "window": (37, 6), "align": [500, 203, -3]},
    "out-of-reach": {"causal": True, "window": (9, None), "align": [2000, -400, 340]},
}
each_band = pytest.mark.parametrize("band", BANDS.values(), ids=BANDS)


def unseen_keys(case):
    """Shaped like the rows of k: true where no query of any sequence sees the key."""
    queries, keys = reference.layouts(case.q, case.k, case.options)
    seen = reference.visibility(queries, keys, 1, case.options).any(2)
    return keys.scatter(~seen[..., None], True)


def with_unseen(case, value):
    unseen = unseen_keys(case)
    # masked_fill does not take fp8.
    k, v = (cache.float().masked_fill(unseen, value).to(cache.dtype) for cache in (case.k, case.v))
    return case.but(k=k, v=v)


def with_freed_pages(case):
    """Table entries whose pages hold no key that is seen become numbers outside the pool."""
    table = case.options["page_table"]
    is_free = unseen_keys(case).flatten(1).all(1)[table.clamp(0, len(case.k) - 1).long()]
    outside = torch.where(torch.arange(table.shape[1], device=table.device) % 2 == 0, -1, 2**31 - 1)
    return case.but(page_table=torch.where(is_free, outside, table).int())


@each_cache
@each_query_count
@each_band
def test_unseen_keys_of_a_cache_may_hold_anything(backend, kind, queries, band):
    case = KINDS[kind](cached(backend, queries, [1008, 777, 333], heads=(4, 2), **band))
    results = check(case)
    recycled = with_unseen(case, math.nan)
    assert_identical(run(recycled), results)
    if "paged" in kind:
        assert_identical(run(with_freed_pages(recycled)), results)


@on_kinds("padded", "paged")
def test_each_sequence_of_a_mixed_batch_has_its_own_unseen_keys(backend, kind, monkeypatch):
    lengths, starts = [900, 333, 500, 40, 700], [0, 24, 7, 0, 0]
    case = cached(backend, [1, 130, 0, 3, 20], lengths, starts_k=starts, window=(70, None))
    case = KINDS[kind](case)
    results = check(case)
    recycled = with_unseen(case, math.nan)
    if kind == "paged":
        recycled = with_freed_pages(recycled)
    assert_identical(run(recycled), results)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    assert_identical(run(recycled), results)


@pytest.mark.parametrize("page_size", [1, 24, 256])
@pytest.mark.parametrize("queries", [1, 40])
def test_freed_pages_of_any_size(backend, page_size, queries):
    case = paged(cached(backend, queries, [1008, 777], window=(101, None)), page_size)
    assert_identical(run(with_freed_pages(with_unseen(case, math.nan))), check(case))


@pytest.mark.parametrize(
    ("entry", "is_refused"), [(0, False), (9, False), (10, True), (13, True), (14, False), (19, False)]
)
def test_only_entries_with_a_key_in_use_are_checked(backend, entry, is_refused, monkeypatch):
    """The queries see keys 175 to 208: the last of page 10, and the first of page 13."""
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    case = paged(cached(backend, 3, [320], window=(31, None), align=[206]))
    table = case.options["page_table"].clone()
    table[0, entry] = -1
    if is_refused:
        with pytest.raises(ValueError, match=rf"page_table\[0, {entry}\] is -1"):
            run(case.but(page_table=table))
    else:
        Expected(case).check(run(case.but(page_table=table)))


def check_training(case):
    check(case)
    for form in case, case.lengthened():
        clean, unseen = run(form), unseen_keys(form)
        results = run(with_unseen(form, math.nan))
        assert_identical(results, clean, repeatable(form))
        assert all(results[name].isfinite().all() for name in results if name != "lse")
        assert not results["dk"].masked_select(unseen).any()
        assert not results["dv"].masked_select(unseen).any()
    Expected(case).check(run(with_unseen(case, math.inf)))


@each_tiling
@each_query_count
@each_band
@pytest.mark.one_gpu_case_in(3)
def test_unseen_keys_in_training(backend, queries, band):
    check_training(backend.case((3, queries), (3, 1008), (4, 2), seqlens_k=[1008, 777, 333], **band))


@each_query_count
def test_unseen_keys_of_equal_sequences_in_training(backend, queries):
    check_training(backend.case((2, queries), (2, 1008), (4, 2), window=(101, 30), align=333))


def test_unseen_keys_of_packed_sequences_in_training(backend):
    case = backend.packed([1, 130, 0, 40], [900, 333, 70, 41], (4, 2), causal=True, window=(70, None))
    check_training(case)


def test_unseen_keys_add_nothing_to_the_gradients_of_score_terms(backend):
    case = backend.case((2, 70), (2, 500), window=(101, 30), align=203, softcap=20.0)
    bias = torch.randn(2, 2, 70, 500, generator=torch.Generator().manual_seed(0)).to(case.q)
    case = case.but(bias=bias)
    Expected(case).check(run(with_unseen(case, math.nan)))
