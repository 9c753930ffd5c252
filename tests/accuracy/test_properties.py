"""Drawn combinations of features, shapes and strides. The draws are the same on every run."""

import importlib

import pytest
from hypothesis import strategies as st

from support.backends import BF16, CPU, GPU, GPU_TILINGS, cpu_only, gpu_only, on
from support.caches import GPU_BF16, GPU_FP32
from support.drawing import ANY_FEATURES, cases, check_drawn, steps
from support.features import EVERYTHING, EVERYTHING_ELSE, KERNELS, on_pairs


def test_an_import_changes_no_draw(tmp_path, monkeypatch):
    before, after = [], []
    check_drawn(st.integers(0, 10**6), "imports", 300, is_gpu=False, check=before.append)
    (tmp_path / "many_numbers.py").write_text(f"NUMBERS = {tuple(range(1000, 1100))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_numbers")
    check_drawn(st.integers(0, 10**6), "imports", 300, is_gpu=False, check=after.append)
    assert after == before


@on(
    CPU,
    *GPU_TILINGS,
    GPU.but(dtype=BF16, head_size=192, value_size=128),
    GPU.but(dtype=BF16, head_size=33),
)
@pytest.mark.parametrize("part", range(2))
@pytest.mark.one_gpu_case_in(2)
def test_any_sequences_and_band(backend, part):
    check_drawn(cases(backend), f"{backend} {part}", 12 if backend.is_gpu else 80, backend.is_gpu)


@cpu_only
@pytest.mark.parametrize("part", range(4))
def test_any_features(backend, part):
    drawn = ANY_FEATURES.flatmap(lambda features: cases(backend, features))
    check_drawn(drawn, f"features {part}", 40, is_gpu=False)


@gpu_only
@pytest.mark.parametrize("part", range(6))
def test_any_compiled_features(backend, part):
    pairs = st.sampled_from([(variant, features) for features in KERNELS for variant in KERNELS[features]])
    check_drawn(pairs.flatmap(lambda pair: cases(*pair)), f"compiled {part}", 12, is_gpu=True)


@on_pairs([EVERYTHING, EVERYTHING_ELSE])
def test_every_feature_at_once(backend, features):
    check_drawn(
        cases(backend, features), f"{backend} {features}", 8 if backend.is_gpu else 20, backend.is_gpu
    )


@on(CPU, GPU)
@pytest.mark.parametrize("part", range(2))
def test_any_step_against_a_cache(backend, part):
    check_drawn(steps(backend), f"{backend} step {part}", 20 if backend.is_gpu else 40, backend.is_gpu)


@cpu_only
@pytest.mark.parametrize("part", range(2))
def test_any_features_against_a_cache(backend, part):
    drawn = ANY_FEATURES.flatmap(lambda features: steps(backend, features))
    check_drawn(drawn, f"cache features {part}", 40, is_gpu=False)


@gpu_only
@pytest.mark.parametrize(
    ("variant", "features", "fp8"),
    [(GPU, EVERYTHING, False), (GPU_BF16, EVERYTHING_ELSE, True), (GPU_FP32, EVERYTHING, False)],
    ids=["fp16", "fp8", "fp32"],
)
def test_every_feature_against_a_cache(backend, variant, features, fp8):
    check_drawn(steps(variant, features, fp8, one_tile=True), f"{variant} cache", 15, is_gpu=True)
