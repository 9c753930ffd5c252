"""score_mod in both passes, and the gradients of what it captures. test_tracing.py has its operations."""

import math

import pytest
import torch

import foveal
from foveal._attention import _explicit
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, GPU, GPU_BACKEND, Backend, on
from support.caches import cached, paged, quantised
from support.cases import check, run
from support.features import (
    D64,
    D128,
    D128_DETERMINISTIC,
    SCORE_MOD,
    Bias,
    on_kernels,
    with_biases,
    with_features,
    with_sinks,
)
from support.functions import ScoreMod, seeded
from support.key_indices import indexed

each_tiling = on_kernels(SCORE_MOD, cpu=(CPU, CPU.but(dtype=BF16, deterministic=True)))


def by_distance(score, b, h, i, j, table):
    return score + table[h, j - i]


def by_side(score, b, h, i, j, of_queries, of_keys):
    return score * of_queries[b, i].exp() + of_keys[j, h]


def by_pair(score, b, h, i, j, grid):
    return torch.where((i + j) % 3 == 0, score - grid[i, j], score)


def long_formula(score, b, h, i, j, rates):
    return torch.sin(score + rates[h] * torch.log1p((i - j).abs())) * 2 + torch.erf(score / 4)


# The shapes of their tensors, for 2 sequences, 4 heads, 200 queries and 330 keys.
FORMULAS = {
    by_distance: [(4, 600)],
    by_side: [(2, 200), (330, 4)],
    by_pair: [(200, 330)],
    long_formula: [(4,)],
}


def with_formula(case, formula, dtype=torch.float32):
    tensors = (
        seeded(case.q.device, *shape, seed=n).to(dtype) / 2 for n, shape in enumerate(FORMULAS[formula])
    )
    return case.but(score_mod=ScoreMod(formula, tuple(tensors)))


@each_tiling
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_a_cap_and_a_table_of_distances(backend, causal):
    check(
        with_features(backend.case((2, 300), (2, 333), (4, 2), causal=causal, lse_gradient=True), SCORE_MOD)
    )


@on(CPU, D128, D128_DETERMINISTIC)
@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.__name__)
@pytest.mark.one_gpu_case_in(2)
def test_each_way_of_reading_a_tensor(backend, formula):
    check(with_formula(backend.case((2, 200), (2, 330), (4, 2), window=(150, 40)), formula, backend.dtype))


@on(CPU, D64)
def test_positions_count_from_each_sequences_start(backend):
    case = backend.packed([300, 0, 131, 9], [270, 9, 333, 0], (4, 2), window=(200, 50))
    check(with_features(case, SCORE_MOD).with_padding(math.nan))


@on(CPU, D64)
def test_biases_come_first_and_get_their_gradients_through_it(backend):
    case = with_biases(
        backend.case((2, 150), (2, 200), (4, 2), softcap=9.0), [Bias(), Bias("Q1", fp32=True)], ["1H", "B1"]
    )
    check(with_sinks(with_features(case, SCORE_MOD)))


in_bf16 = on(CPU.but(dtype=BF16), D128)
# Heads over 256 have kernels of their own.
also_wide = on(CPU.but(dtype=BF16), D128, Backend(GPU_BACKEND, BF16, 320))


@in_bf16
@pytest.mark.parametrize("features", ["plain", "dropout", "sinks-and-lse", "key-indices"])
def test_a_row_bias_collects_no_rounding_of_the_output(backend, features):
    """Without sinks, a shift of a whole row changes nothing, so its gradient is 0."""
    case = backend.case((2, 300), (2, 70), (4, 2), causal=True, lse_gradient=features == "sinks-and-lse")
    case = case.but(
        score_mod=ScoreMod(lambda score, *_: score / 2), bias=seeded(backend.device, 1, 4, 300, 1)
    )
    if features == "dropout":
        case = case.but(dropout_p=0.2, rng_state=(1, 2))
    if features == "sinks-and-lse":
        case = with_sinks(case)
    check(indexed(case, 9) if features == "key-indices" else case)


@also_wide
@pytest.mark.parametrize("named", [False, True], ids=["all-keys", "key-indices"])
@pytest.mark.parametrize("sharpness", [1, 16])
def test_nor_does_a_captured_shift(backend, named, sharpness):
    """At 24 channels, the sizes of an element's terms add up to about 30. fp32 rounds those by 4e-6."""
    shifts = seeded(backend.device, 2, 300)
    shifted = ScoreMod(lambda score, b, h, i, j, shifts: score + shifts[h, i], (shifts,))
    case = backend.case((1, 300), (1, 8), score_mod=shifted)
    case = case.but(q=case.q * sharpness)
    gradient = run(indexed(case, 6) if named else case)["dcaptured0"]
    assert gradient.abs().max() < 4e-6 * math.sqrt(backend.head_size / 24)


@on(D128, Backend(GPU_BACKEND, BF16, 320))
@pytest.mark.parametrize("packed", [False, True], ids=["regular", "packed"])
def test_delta_is_corrected_across_split_keys(backend, packed):
    case = backend.packed([70, 3], [9000, 40]) if packed else backend.case((1, 70), (1, 9000))
    shifted = ScoreMod(
        lambda score, b, h, i, j, shifts: score + shifts[h, i], (seeded(backend.device, 2, 70),)
    )
    case = case.but(score_mod=shifted)
    leaves = case.with_leaves()
    assert "foveal_merge_row_sums" in foveal.explain(*leaves.inputs, **leaves.options)
    assert check(case)["dcaptured0"].abs().max() < 4e-6


@on(D128)
def test_a_row_bias_is_summed_across_split_keys(backend):
    case = backend.case((1, 70), (1, 9000), lse_gradient=True, bias=seeded(backend.device, 1, 2, 70, 1))
    check(with_sinks(case))
    check(with_sinks(case.but(score_mod=ScoreMod(lambda score, *_: score / 2))))


@in_bf16
def test_a_backward_may_take_some_of_the_keys_with_the_stats_of_all(backend):
    """As in a ring. The gradients of the parts then add up to the whole's, but for delta's error.

    Only the whole can correct that. It is larger on a GPU, which rounds P too.
    """
    case = backend.case((1, 40), (1, 90))
    shifts = seeded(backend.device, 2, 40)
    options = {"score_mod": lambda score, b, h, i, j: score * shifts[h, i]}
    out, _, stats, residual = _explicit.forward_and_residual(case.q, case.k, case.v, **options)

    def gradient(keys):
        result = torch.empty_like(shifts)
        tensors = case.grad_out, case.q, case.k[:, keys], case.v[:, keys], out
        _explicit.backward(*tensors, stats=stats, residual=residual, grad_captured=[result], **options)
        return result

    parts = gradient(slice(0, 50)) + gradient(slice(50, 90))
    torch.testing.assert_close(parts, gradient(slice(None)), atol=2e-2 if backend.is_gpu else 1e-3, rtol=0)


@on(CPU.but(dtype=BF16), D128)
@pytest.mark.parametrize("queries", [1, [90, 2]], ids=["decode", "mixed"])
def test_a_paged_fp8_cache(backend, queries):
    check(with_features(quantised(paged(cached(backend, queries, [900, 133]))), SCORE_MOD))


@on(CPU, D64)
def test_key_indices(backend):
    check(with_features(indexed(backend.case((2, 40), (2, 300), (6, 2)), 70), SCORE_MOD))


@on(CPU.but(dtype=BF16, head_size=320), Backend(GPU_BACKEND, BF16, 320))
def test_wide_heads(backend):
    check(with_features(backend.case((1, 150), (1, 200), (4, 2), causal=True), SCORE_MOD))


@on(CPU, GPU)
def test_nan_at_a_hidden_pair_does_no_harm(backend):
    def spoilt_above(score, b, h, i, j, gains):
        return score * gains[h] * (i - j + 1).sqrt().clamp(max=1)

    case = backend.case((1, 200), (1, 200), causal=True)
    tensors = (1 + seeded(backend.device, 2) / 4,)
    expected = Expected(
        case.but(score_mod=ScoreMod(lambda score, b, h, i, j, gains: score * gains[h], tensors))
    )
    expected.check(run(case.but(score_mod=ScoreMod(spoilt_above, tensors))))


@on(CPU, GPU)
def test_minus_infinity_hides_a_pair(backend):
    case = backend.case((1, 200), (1, 300), lse_gradient=True)
    results = run(case.but(score_mod=lambda score, b, h, i, j: torch.where(j < i - 5, score, -math.inf)))
    Expected(case.but(causal=True, align=-6)).check(results)


@on(CPU.but(deterministic=True), D128_DETERMINISTIC)
def test_captured_gradients_repeat_under_deterministic(backend):
    case = with_features(backend.case((3, 500), (3, 500), (4, 2)), SCORE_MOD)
    first = run(case)
    for _ in range(3):
        assert_identical(first, run(case))
