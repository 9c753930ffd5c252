"""Calls that fill a GPU several times over. Each block then takes many items, in ways of their own."""

import pytest
import torch

import foveal
from support import evoformer
from support.accuracy import Expected, assert_identical
from support.backends import FP32, GPU, GPU_TILINGS, on
from support.cases import check, run
from support.features import D64, D128, FULL_BIAS, with_biases, with_sinks

each_fused_backward = on(D64, D128)


def check_with_fused_passes(case):
    """On Hopper, the backward kernel's spare warps must preprocess and postprocess."""
    __tracebackhide__ = True
    leaves = case.with_leaves()
    text = foveal.explain(*leaves.inputs, **leaves.options)
    assert ("spare warps" in text) == (GPU.name == "sm90")
    expected, first, second = Expected(case), run(case), run(case)
    expected.check(first)
    expected.check(second)
    assert_identical(first, second, ("dk", "dv"))


@on(D64, D128, D128.but(head_size=72))
def test_fused_passes(backend):
    case = backend.case((22, 530), (22, 1100), heads=(8, 4), lse_gradient=True)
    check_with_fused_passes(with_sinks(case))


@each_fused_backward
def test_fused_passes_with_sequences_that_see_little_or_nothing(backend):
    diagonals = [1000, 1000, 0, -2000, 500, -2000, -1000, -2000, 7]
    check_with_fused_passes(backend.case((9, 1100), (9, 2100), heads=(6, 6), causal=True, align=diagonals))


@on(D128)
def test_fused_passes_with_an_fp32_output(backend):
    check_with_fused_passes(backend.case((16, 520), (16, 1030), heads=(6, 6), out_dtype=FP32))


@on(D128)
def test_fused_passes_with_a_learned_bias(backend):
    case = backend.case((16, 520), (16, 1030), heads=(6, 6))
    check_with_fused_passes(with_biases(case, FULL_BIAS.biases, ["B1"]))


@on(D128)
def test_fused_passes_with_two_batch_axes(backend):
    evoformer.check(evoformer.rows_case(backend, [], (4, 4), (520, 1030), 6))


@on(D64)
def test_no_query_heads_leave_no_fused_passes(backend):
    results = run(backend.case((16, 520), (16, 1030), heads=(0, 6)))
    assert not results["dk"].any()
    assert not results["dv"].any()


@on(D128)
def test_fused_passes_with_huge_scores(backend):
    """Every score is exact in fp32."""
    case = backend.case((16, 520), (16, 1030), heads=(6, 6), scale=0.25)
    q, k = (case.q * 1.5).round(), (case.k * 1.5).round()
    q[..., 0] = 32 * (torch.arange(520, device=backend.device) % 150 == 149)[:, None]
    k[..., 0] = 2**11
    check_with_fused_passes(case.but(q=q, k=k))


@on(D64, D128)
@pytest.mark.parametrize("keys", [77, 257, 197])
def test_key_tiles_that_suit_the_length(backend, keys):
    check(backend.case((15, 200), (15, keys), heads=(12, 4)))


@on(*GPU_TILINGS[:3])
@pytest.mark.parametrize("batch", [3, 5, 9])
def test_causal_tiles_of_every_cost(backend, batch):
    """A few rounds of them are dealt out, and more are claimed."""
    check(backend.case((batch, 700), (batch, 650), heads=(12, 12), causal=True))


@on(*GPU_TILINGS[:3])
def test_long_short_and_empty_items_in_turn(backend):
    keys = [(700, 0, 1, 130, 0, 0, 256)[index % 7] for index in range(40)]
    check(backend.case((40, 150), (40, 700), heads=(6, 2), seqlens_k=keys).with_padding(torch.nan))


@each_fused_backward
def test_a_causal_grid_whose_first_keys_would_finish_last(backend):
    check(backend.case((1, 1600), (1, 1600), heads=(24, 8), causal=True))


@on(*GPU_TILINGS[:3])
def test_split_tiles_with_fewer_steps_than_parts(backend):
    """The last tiles of keys are seen by few queries, and some by none."""
    case = backend.case((2, 1500), (2, 1900), heads=(3, 1), causal=True, align=0)
    assert "each tile split in" in foveal.explain(*case.with_leaves().inputs, **case.options)
    first = check(case)
    assert_identical(first, run(case), ("dk", "dv"))


@on(D128)
def test_split_tiles_with_two_batch_axes(backend):
    evoformer.check(evoformer.rows_case(backend, [], (2, 3), (2500, 200), 2))


@on(*GPU_TILINGS[:3])
@pytest.mark.parametrize("queries", [33, 64])
def test_few_queries_in_many_heads(backend, queries):
    check(backend.case((6, queries), (6, 700), heads=(12, 12), causal=queries == 33))
