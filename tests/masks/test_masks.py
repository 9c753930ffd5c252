"""Causal masks, windows and their alignment."""

import pytest
import torch

from support.backends import each_tiling
from support.cases import check, check_same, run

LENGTHS = [(300, 300), (130, 421), (421, 130)]
WINDOWS = [(0, 0), (1, 0), (0, 1), (63, 0), (64, 64), (127, 129), (200, None), (None, 31), (1000, 1000)]


@each_tiling
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (300, 1), (130, 421), (421, 130), (256, 384)])
@pytest.mark.one_gpu_case_in(4)
def test_causal_corners(backend, align, queries, keys):
    check(backend.case((2, queries), (2, keys), causal=True, align=align))


@pytest.mark.parametrize("align", [-(2**40), -300, -299, -128, -1, 0, 1, 64, 129, 259, 2**31, 2**40])
def test_causal_with_a_given_diagonal(backend, align):
    check(backend.case((1, 300), (1, 260), causal=True, align=align))


@each_tiling
@pytest.mark.parametrize("mask", [{"causal": True}, {"window": (70, 5)}], ids=["causal", "window"])
@pytest.mark.one_gpu_case_in(2)
def test_a_diagonal_for_each_sequence(backend, mask):
    check(backend.case((6, 200), (6, 270), align=[0, 70, -130, 1000, -1000, 129], **mask))
    check(backend.packed([200, 64, 9], [150, 300, 9], align=[-20, 128, 3], **mask))


@each_tiling
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.one_gpu_case_in(4)
def test_windows(backend, window):
    for queries, keys in LENGTHS:
        check(backend.case((1, queries), (1, keys), window=window))


@pytest.mark.parametrize("align", ["top_left", -50, 190])
@pytest.mark.parametrize("causal", [False, True])
def test_window_causal_and_alignment_apply_together(backend, align, causal):
    check(backend.case((2, 330), (2, 270), heads=(4, 2), window=(100, 40), causal=causal, align=align))


def test_huge_diagonal_and_window_that_cancel(backend):
    check(backend.case((1, 200), (1, 200), align=2**40, window=(2**40 + 30, None)))
    diagonals = backend.indices([-(2**40), 2**40], torch.int64)
    check(backend.case((2, 200), (2, 200), align=diagonals, window=(None, 2**40 + 30)))


@pytest.mark.parametrize("window", [(None, None), (2**31 - 1, 2**31 - 1), (2**32, 2**62)], ids=str)
def test_windows_that_hide_nothing(backend, window):
    check(backend.case((1, 140), (1, 200), window=window))


def test_alignment_without_a_mask_changes_nothing(backend):
    case = backend.case((2, 140), (2, 200))
    check_same(case, case.but(align=-77))


@each_tiling
@pytest.mark.parametrize("window", [(None, 0), (37, 0), (130, 70)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_exactly_the_right_keys_are_seen(backend, window):
    """With equal scores, the LSE counts a row's keys, so one wrong key cannot hide in rounding."""
    case = backend.case((1, 450), (1, 600), window=window)
    counts = run(case.but(q=torch.zeros_like(case.q)), backward=False)["lse"].exp().round()
    left, right = window
    expected = [
        min(i + 150 + right, 599) - (0 if left is None else max(i + 150 - left, 0)) + 1 for i in range(450)
    ]
    assert counts[0].tolist() == [expected, expected]
