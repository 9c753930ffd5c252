"""With small heads and enough work, Hopper's forward takes 192 or 256 rows at once instead of 128."""

import pytest
import torch

import foveal
from support.backends import BF16, FP32, GPU, on
from support.caches import cached, paged
from support.cases import check
from support.features import with_sinks

BATCH, HEADS = 24, (24, 6)
# Lengths that fill the tiles of each height best.
LENGTHS = {192: 330, 256: 250}

each_height = pytest.mark.parametrize("height", LENGTHS)


def square(backend, height, heads=HEADS, **options):
    rows = (BATCH, LENGTHS[height])
    return backend.case(rows, rows, heads, **options)


def for_ragged(backend, height):
    """A ragged batch gets the tallest tiles only at small head sizes."""
    return backend.but(head_size=32) if height == 256 else backend


def varied(*values):
    return [values[index % len(values)] for index in range(BATCH)]


def check_forward(case, height):
    __tracebackhide__ = True
    text = foveal.explain(*case.inputs, **case.options)
    assert (f"tiles of {height} " in text) or GPU.name != "sm90"
    check(case.forward_only())


@on(GPU, GPU.but(dtype=BF16, head_size=32), GPU.but(head_size=24, value_size=40))
@each_height
@pytest.mark.parametrize(("causal", "heads"), [(False, (24, 24)), (True, (24, 24)), (True, HEADS)], ids=str)
def test_head_sizes(backend, height, causal, heads):
    check_forward(with_sinks(square(backend, height, heads, causal=causal)), height)


@on(GPU.but(head_size=72), GPU.but(dtype=BF16, head_size=96))
@pytest.mark.parametrize("causal", [False, True])
def test_wider_heads_take_three_warpgroups(backend, causal):
    check_forward(backend.case((12, 570), (12, 900), HEADS, causal=causal), 192)


@on(GPU)
@each_height
def test_warpgroups_that_see_little_or_nothing(backend, height):
    diagonals = varied(0, -1, 1, -63, -64, -65, -130, -249, -400, 17, 64, 400)
    check_forward(square(backend, height, causal=True, align=diagonals), height)


@on(GPU)
@each_height
@pytest.mark.parametrize("window", [(200, 0), (130, 70), (None, 20), (20, None)])
def test_windows(backend, height, window):
    # Packed heads would get the tallest tiles under a narrow window.
    check_forward(square(backend, height, (24, 24) if height == 192 else HEADS, window=window), height)


@on(GPU)
@each_height
@pytest.mark.parametrize("causal", [False, True])
def test_padded_sequences(backend, height, causal):
    longest = LENGTHS[height]
    lengths = {
        "seqlens_q": varied(longest, 1, 64, 0, 65, 129, 193),
        "seqlens_k": varied(longest, 0, 63, 200, 1),
    }
    check_forward(
        square(for_ragged(backend, height), height, causal=causal, **lengths).with_padding(torch.nan), height
    )


@on(GPU)
@each_height
def test_packed_sequences(backend, height):
    mean = LENGTHS[height]
    lengths = varied(1, 2 * mean - 1, 0, 2 * mean, mean - 70, mean + 70)
    check_forward(for_ragged(backend, height).packed(lengths, lengths, HEADS, causal=True), height)


@on(GPU)
@each_height
def test_an_fp32_output(backend, height):
    check_forward(square(backend, height, causal=True, out_dtype=FP32), height)


@on(GPU)
@each_height
def test_prefill_against_pages(backend, height):
    queries = LENGTHS[height]
    check_forward(
        paged(cached(for_ragged(backend, height), queries, varied(queries, 400, 7, 513), HEADS)), height
    )


@on(GPU)
@each_height
def test_huge_scores_beside_small_ones(backend, height):
    """Every score is exact in fp32."""
    case = square(backend, height, causal=True, scale=0.25)
    q, k = (case.q * 1.5).round(), (case.k * 1.5).round()
    q[:, ::50, :, 0], k[:, ::3, :, 0] = 32, 2**11
    check_forward(case.but(q=q, k=k), height)
