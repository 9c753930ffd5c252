"""ALiBi, the softcap and sinks."""

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, GPU, GPU_TILINGS, each_backward, each_tiling, on
from support.cases import check, check_same, run
from support.explicit import both_passes
from support.features import (
    D64,
    LINEAR_ALIBI,
    SOFTCAP,
    SQRT_ALIBI,
    on_kernels,
    on_pairs,
    slopes,
    with_sinks,
)
from support.strides import restride

each_alibi = on_pairs([LINEAR_ALIBI, SQRT_ALIBI])
one_alibi = on_kernels(LINEAR_ALIBI, where=lambda backend: backend == D64)


def with_alibi(case, features, pattern="H"):
    return case.but(alibi_slopes=slopes(case, pattern), alibi_distance=features.alibi)


@each_alibi
@pytest.mark.parametrize("pattern", ["H", "BH"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_alibi(backend, features, pattern, causal):
    case = backend.case((3, 300), (3, 420), heads=(4, 2), causal=causal, lse_gradient=True)
    check(with_alibi(case, features, pattern))


@each_alibi
@pytest.mark.parametrize("align", ["bottom_right", "top_left", -170, 5000, [9, -200, 130]], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_alibi_follows_the_alignment(backend, features, align):
    padded = backend.case((3, 270), (3, 200), seqlens_q=[270, 5, 131], starts_k=[0, 70, 9], align=align)
    packed = backend.packed([270, 1, 131], [90, 300, 131], window=(150, 100), align=align)
    for case in (padded, packed):
        check(with_alibi(case, features, "BH").with_padding(torch.nan))


@each_alibi
def test_slopes_that_are_zero_negative_or_steep(backend, features):
    case = with_alibi(backend.case((1, 300), (1, 500), heads=(4, 4)), features)
    check(case.but(alibi_slopes=torch.tensor([0, -0.05, 3, 1e6], device=backend.device)))


@on_kernels(LINEAR_ALIBI, cpu=(), where=lambda backend: backend == D64)
def test_alibi_distances_are_exact_where_fp32_cannot_hold_the_positions(backend):
    tail = backend.case((1, 140), (1, 301), heads=(1, 1), window=(100, 0))
    tail = tail.but(alibi_slopes=torch.tensor([0.7], device=backend.device))
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 2**24, 0)) for x in (tail.k, tail.v))
    results = run(tail.but(k=k, v=v))
    Expected(tail).check(results | {name: results[name][:, 2**24 :] for name in ("dk", "dv")})


@each_alibi
def test_alibi_is_exact_near_the_diagonal_far_along_a_sequence(backend, features):
    """Adding slope * j alone would do for a causal softmax, but not for its rounding or its LSE."""
    case = with_alibi(backend.case((1, 20), (1, 40_000), causal=True), features)
    check(case.but(alibi_slopes=torch.tensor([0.7, 0.003], device=backend.device)))


@one_alibi
def test_slopes_and_sinks_take_any_float_dtype_and_strides(backend):
    case = backend.case((2, 70), (2, 90), heads=(4, 2))
    given = {"alibi_slopes": slopes(case, "BH"), "sinks": with_sinks(case).options["sinks"]}
    for dtype in (FP16, BF16):
        check(case.but(**{name: tensor.to(dtype) for name, tensor in given.items()}))
    doubles = run(case.but(**{name: tensor.double() for name, tensor in given.items()}))
    Expected(case.but(**given)).check(doubles)
    strided = {name: restride(tensor, steps={-1: 3}, offset=1) for name, tensor in given.items()}
    check_same(case.but(**given), case.but(**strided))


@on_kernels(SOFTCAP, cpu=[CPU, CPU.but(dtype=BF16)])
@pytest.mark.parametrize(
    ("softcap", "scale"), [(0.01, None), (1, None), (30.0, 1.0), (50.0, None), (1e30, None)]
)
@pytest.mark.one_gpu_case_in(2)
def test_softcap(backend, softcap, scale):
    check(
        backend.case((2, 270), (2, 330), (4, 2), softcap=softcap, scale=scale, causal=True, lse_gradient=True)
    )


@on_kernels(SOFTCAP)
def test_a_softcap_tames_huge_scores_and_leaves_hidden_keys_hidden(backend):
    case = backend.packed([200, 9], [131, 300], softcap=2.0, window=(40, 3))
    results = check(case.but(q=case.q * 2000, k=case.k * 2000).with_padding(torch.nan))
    assert results["lse"].max() <= 2 + torch.tensor(44.0).log() + 1e-3


@each_tiling
def test_sinks(backend):
    check(with_sinks(backend.case((3, 270), (3, 330), heads=(4, 2), causal=True)))
    check(with_sinks(backend.packed([200, 3, 65], [201, 70, 7], window=(20, 0), lse_gradient=True)))


@each_backward
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        pytest.param(((2, 300), (2, 90)), {"causal": True}, id="masked"),
        pytest.param(((3, 200), (3, 90)), {"seqlens_q": [200, 0, 70], "seqlens_k": [0, 90, 9]}, id="padded"),
        pytest.param(
            ((400,), (99,)), {"cu_seqlens_q": [7, 150, 260], "cu_seqlens_k": [0, 0, 90]}, id="packed"
        ),
        pytest.param(((2, 150), (2, 0)), {}, id="no-keys"),
        pytest.param(((2, 0), (2, 150)), {}, id="no-queries"),
        pytest.param(((0, 5), (0, 7)), {}, id="no-sequences"),
    ],
)
@pytest.mark.one_gpu_case_in(2)
def test_an_empty_rows_lse_is_its_sink(backend, rows, options):
    """The gradient of that LSE goes to the sink, unless the row is padding."""
    check(with_sinks(backend.case(*rows, lse_gradient=True, **options)).with_padding(torch.nan))


@on(CPU, CPU.but(dtype=BF16), GPU, GPU_TILINGS[4])
@pytest.mark.parametrize("sink", [-torch.inf, -3e38, -100.0, 100.0, 1e9, 3e38])
@pytest.mark.one_gpu_case_in(2)
def test_extreme_sinks(backend, sink):
    case = backend.case((2, 200), (2, 150), causal=True, lse_gradient=True)
    check(case.but(sinks=torch.tensor([sink, 1.0], device=backend.device)))


@on(CPU, GPU_TILINGS[1])
def test_a_sink_as_huge_as_the_scores_takes_its_share(backend):
    case = backend.but(head_size=128).case((1, 70), (1, 3), scale=2.0**-7)
    q, k = torch.full_like(case.q, 2.0**14), torch.full_like(case.k, 2.0**14)
    check(case.but(q=q, k=k, sinks=torch.full((2,), 2.0**28, device=backend.device)))


@each_backward
def test_sinks_with_a_plain_lse_or_no_gradient_of_their_own(backend):
    case = with_sinks(backend.case((2, 200), (2, 150), causal=True, lse_gradient=True))
    Expected(case).check(both_passes(case, saved="lse"))
    assert_identical(check(case.but(frozen=("dsinks",))), run(case), ("out", "lse"))


def test_only_the_sinks_require_a_gradient(backend):
    case = with_sinks(backend.case((2, 140), (2, 200)))
    sinks = case.options["sinks"].requires_grad_()
    foveal.attention(*case.inputs, sinks=sinks).backward(case.grad_out)
    Expected(case).check({"dsinks": sinks.grad})
