"""Backward passes in which Hopper stores dS. They are large, since each portion must fill the GPU."""

import math
import re
from typing import NamedTuple

import pytest
import torch

import foveal
from support import evoformer
from support.accuracy import assert_identical
from support.backends import BF16, FP16, FP32, GPU_BACKEND, Backend, on
from support.cases import GRADIENTS, check, run
from support.features import D64, D128, Bias, with_biases, with_sinks
from support.hard_inputs import with_means, with_peaks

pytestmark = pytest.mark.skipif(GPU_BACKEND != "sm90", reason="only the Hopper kernels store dS")

# Their dK/dV kernels have tiles of 64 x 64, 128 x 32 and 128 x 64.
D256 = Backend(GPU_BACKEND, BF16, 256)
D192 = Backend(GPU_BACKEND, BF16, 192, 128)
DETERMINISTIC = Backend(GPU_BACKEND, FP16, 128, deterministic=True)


class Portions(NamedTuple):
    count: int
    stride: int
    splits: bool


def check_stored(case):
    """Returns the call's portions. Every sum has a fixed order, with `deterministic` or without."""
    __tracebackhide__ = True
    leaves = case.with_leaves()
    text = foveal.explain(*leaves.inputs, **leaves.options)
    assert_identical(check(case), run(case), (*GRADIENTS, *case.learned()))
    found = re.search(r"stored dS: (\d+), each with \d+ of \d+ key heads and 1 of every (\d+)", text)
    assert found, text
    return Portions(*map(int, found.groups()), splits=bool(re.search("dkdv: .* split in", text)))


@on(D256, D192, D192.but(head_size=152, value_size=152))
def test_one_portion(backend):
    case = backend.case((22, 530), (22, 700), (6, 6), lse_gradient=True)
    check_stored(with_sinks(with_means(case)))


@on(D256, D192, DETERMINISTIC)
def test_several_portions_under_a_causal_mask(backend):
    assert check_stored(with_peaks(backend.case((7, 3100), (7, 3300), (6, 6), causal=True))).count > 1


@on(D256, D192)
def test_a_head_in_several_portions(backend):
    portions = check_stored(backend.case((1, 9000), (1, 9100), (2, 2)))
    assert portions.stride > 1
    assert portions.splits


@on(D256)
def test_a_long_causal_group(backend):
    assert check_stored(backend.case((1, 12_100), (1, 12_000), (8, 2), causal=True)).stride > 1


@on(D256)
def test_queries_that_see_no_key(backend):
    check_stored(backend.case((22, 700), (22, 530), (6, 3), causal=True))


@on(D256, D192)
def test_keys_behind_every_window_may_hold_nan(backend):
    case = backend.case((11, 1000), (11, 2500), (6, 6), window=(300, 20))
    check_stored(case)
    k, v = case.k.clone(), case.v.clone()
    k[:, :1200] = v[:, :1200] = math.nan
    assert_identical(run(case.but(k=k, v=v)), run(case), GRADIENTS)


@on(D256)
@pytest.mark.parametrize(
    "options",
    [{"softcap": 3.0}, {"dropout_p": 0.2, "rng_state": (1, 2)}, {"out_dtype": FP32}],
    ids=["softcap", "dropout", "fp32-out"],
)
def test_with_other_features(backend, options):
    check_stored(backend.case((11, 530), (11, 700), (6, 6), **options))


@on(D64, D128)
@pytest.mark.parametrize("leading", ["1H", "BH"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_gradient_of_a_bias(backend, leading, causal):
    case = backend.case((9, 1050), (9, 1100 + causal), (14, 7), causal=causal)
    check_stored(with_biases(case, [Bias()], [leading]))


@on(D64)
def test_a_shared_bias_in_several_portions_of_its_keys(backend):
    case = with_biases(backend.case((30, 2000), (30, 2100)), [Bias()], ["1H"])
    assert check_stored(case).stride > 1


@on(D64)
def test_the_fp32_gradient_of_a_bias_may_be_too_small_for_fp16(backend):
    case = with_biases(backend.case((16, 520), (16, 1030), (6, 6)), [Bias(fp32=True)], ["1H"])
    tiny = case.but(grad_out=case.grad_out.sign() * 2**-18)
    expected = run(case.but(grad_out=case.grad_out.sign()))["dbias0"] * 2**-18
    assert (run(tiny)["dbias0"] - expected).norm() < 1e-4 * expected.norm()


@on(D128)
def test_two_biases_in_fp32_and_transposed(backend):
    case = with_biases(backend.case((16, 520), (16, 1030), (6, 6)), [Bias(), Bias(fp32=True)], ["1H", "1H"])
    check_stored(case.with_biases(lambda bias: bias.mT.contiguous().mT))


@on(D256)
def test_two_batch_axes(backend):
    case = evoformer.rows_case(backend, [], (3, 4), (530, 700), 6)
    assert "stored dS" in evoformer.explain(case)
    evoformer.check(case)


@on(D256)
def test_a_graph_replays_every_portion(backend):
    case = backend.case((7, 2100), (7, 2300), (6, 6))
    expected = run(case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(case)
    for _ in range(2):
        for name in GRADIENTS:
            results[name].zero_()
        graph.replay()
        assert_identical(results, expected, GRADIENTS)
