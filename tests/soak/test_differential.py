"""Thousands of drawn calls against the fp64 reference, with guard bands round every buffer.

A configuration is what costs a GPU a compile. The CPU runs the same ones.
"""

import random
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st

from foveal import _native
from support import evoformer, fp8
from support.backends import BF16, FP16, FP32, GPU_BACKEND, Backend
from support.cases import run
from support.drawing import LENGTHS, cases, check_drawn, restrided, steps
from support.features import Bias, Features
from support.guards import guard_bands
from support.softmax import check_softmax, random_scores
from support.strides import GRID_STRIDES

CALLS = 25
HEAD_SIZES = [(size, None) for size in (8, 33, 64, 64, 72, 80, 96, 128, 128, 160, 256)] + [
    (192, 128),
    (64, 256),
]
WIDE_SIZES = [(264, None), (320, None), (384, None), (512, None), (576, 512), (192, 320)]
SEEDS = st.integers(0, 10_000)

# A GPU waits for several compiles, and a CPU for the reference of the largest calls.
pytestmark = pytest.mark.timeout(300 if torch.cuda.is_available() else 1800)


@pytest.fixture(autouse=True)
def _guarded():
    with guard_bands():
        yield


def configurations(count):
    return pytest.mark.parametrize("number", range(count))


def variant(backend, draw, dtypes, sizes=HEAD_SIZES):
    head_size, value_size = draw.choice(sizes)
    return Backend(
        backend.name, draw.choice(dtypes), head_size, value_size, deterministic=draw.random() < 0.3
    )


def features(draw):
    def sometimes():
        return draw.random() < 0.25

    biases = [Bias(draw.choice(["QK", "QK", "1K", "Q1", "11"]), sometimes(), sometimes()) for _ in range(2)]
    return Features(
        columns=sometimes(),
        dense=sometimes(),
        softcap=sometimes(),
        alibi=draw.choice(["linear", "sqrt"]) if sometimes() else None,
        dropout=sometimes(),
        biases=tuple(bias for bias in biases if sometimes()),
        score_mod=sometimes(),
        mask_mod=sometimes(),
        blocks=sometimes(),
    )


@configurations(110)
def test_training(backend, number):
    draw = random.Random(f"training {number}")
    chosen = variant(backend, draw, [FP16, BF16] + [FP32] * (GPU_BACKEND == "sm80"))
    check_drawn(cases(chosen, features(draw), as_on_gpu=True), f"training {number}", CALLS, is_gpu=True)


@configurations(55)
def test_serving(backend, number):
    draw = random.Random(f"serving {number}")
    chosen = variant(backend, draw, [FP16, BF16, FP32])
    narrow = chosen.dtype != FP32 and draw.random() < 0.3
    drawn = steps(chosen, features(draw), narrow, one_tile=draw.random() < 0.7, as_on_gpu=True)
    check_drawn(drawn, f"serving {number}", CALLS, is_gpu=True)


@configurations(12)
def test_fp8_queries(backend, number):
    draw = random.Random(f"fp8 {number}")
    chosen = variant(backend, draw, [BF16])
    masks = Features(**{name: draw.random() < 0.25 for name in ("columns", "dense", "mask_mod", "blocks")})
    drawn = (cases if number % 2 == 0 else steps)(chosen, masks, as_on_gpu=True).map(fp8.with_exact_weights)
    check_drawn(drawn, f"fp8 {number}", CALLS, is_gpu=True, check=fp8.check_exact)


@configurations(12)
def test_wide_heads(backend, number):
    draw = random.Random(f"wide {number}")
    chosen = variant(backend, draw, [FP16, BF16], WIDE_SIZES)
    if number % 2 == 0:
        drawn = cases(chosen, features(draw), as_on_gpu=True)
    else:
        drawn = steps(chosen, features(draw), draw.random() < 0.3, one_tile=True, as_on_gpu=True)
    check_drawn(drawn, f"wide {number}", CALLS, is_gpu=True)


@configurations(20)
def test_evoformer(backend, number):
    draw = random.Random(f"evoformer {number}")
    sizes = [8, 16, 24, 32, 32, 48, 64]
    chosen = Backend(backend.name, draw.choice([FP16, BF16]), draw.choice(sizes), None, draw.random() < 0.3)
    kinds = draw.choice([["1K", "QK"], ["1K", "QK"], ["QK", "1K"], ["QK"], ["1K"], []])
    biases = [Bias(axes, fp32=draw.random() < 0.3, frozen=draw.random() < 0.3) for axes in kinds]
    lengths = LENGTHS.map(lambda length: max(length, 2))

    def rows(batch, count, queries, keys, heads, seed):
        case = evoformer.rows_case(chosen, biases, (batch, count), (queries, keys), heads, seed=seed)
        return restrided(case, ["q", "k", "v", "grad_out"])

    shapes = st.tuples(st.integers(1, 2), st.integers(2, 7), lengths, lengths, st.integers(1, 3), SEEDS)
    drawn = shapes.flatmap(lambda shape: rows(*shape))
    check_drawn(drawn, f"evoformer {number}", CALLS, is_gpu=True, check=evoformer.check)


@configurations(15)
def test_softmax(backend, number):
    draw = random.Random(f"softmax {number}")
    chosen = backend.but(dtype=draw.choice([FP16, BF16, FP32]))
    mask, causal = draw.choice(["full", "heads", None]), draw.random() < 0.4
    longest, layout = 3 ** (number % 10 + 3), draw.choice([torch.clone] * 6 + list(GRID_STRIDES.values()))

    def scores(shape, seed):
        made = random_scores(chosen, shape, mask, seed=seed, causal=causal)
        return made.but(x=layout(made.x))

    shapes = st.tuples(
        st.integers(1, 2), st.integers(1, 3), st.integers(1, 5), st.integers(longest // 2, longest)
    )
    check_drawn(
        st.builds(scores, shapes, SEEDS), f"softmax {number}", CALLS, is_gpu=True, check=check_softmax
    )


def past_the_end(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel())


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        (lambda tensors, _: past_the_end(tensors[3]), "written after a tensor"),
        (lambda tensors, _: tensors[1], "written into an input"),
        (lambda _, workspace: past_the_end(workspace), "written after the workspace"),
    ],
    ids=["result", "input", "workspace"],
)
def test_the_guards_notice_a_stray_write(backend, target, complaint):
    def stray(tensors, _options, _to_capsule, get_workspace, *_):
        target(tensors, get_workspace(tensors[0], 512)).zero_()

    with (
        mock.patch.object(_native, "forward", stray),
        guard_bands(),
        pytest.raises(AssertionError, match=complaint),
    ):
        run(backend.case((1, 9), (1, 9)), backward=False)
