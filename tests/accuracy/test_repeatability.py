"""The forward always repeats bit for bit, and so does a deterministic backward."""

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, GPU_TILINGS, cpu_only, cpu_threads, on
from support.cases import check, differentiate, repeatable, run
from support.features import (
    EVERYTHING,
    KERNELS,
    on_kernels,
    on_pairs,
    with_biases,
    with_features,
    with_sinks,
)


def contended_cases(backend):
    """Many key tiles add to each query's gradient, and several query heads to each key's."""
    length = 2000 if backend.is_gpu else 400
    return [
        backend.case((2, length), (2, length), heads=(8, 2), causal=True),
        backend.case((1, 130), (1, 3 * length), heads=(4, 1)),
        backend.packed([length, 5, length // 3], [length, 300, length // 2], heads=(4, 2), window=(300, 200)),
    ]


@on(CPU, CPU.but(deterministic=True), CPU.but(dtype=BF16, deterministic=True), *GPU_TILINGS)
def test_repeated_calls_agree(backend):
    for case in contended_cases(backend):
        first = run(case)
        for _ in range(3):
            assert_identical(run(case), first, repeatable(case))


each_deterministic_kernel = on_pairs(
    KERNELS, cpu=[CPU.but(deterministic=True)], where=lambda backend: backend.deterministic
)


@each_deterministic_kernel
def test_repeated_calls_with_features_agree(backend, features):
    """Many sequences and heads add to each element of a broadcast bias's gradient, and to each sink's."""
    batch, length = (12, 300) if backend.is_gpu else (5, 70)
    dense = backend.case((batch, length), (batch, length + 4), heads=(6, 2), lse_gradient=True)
    lengths = [length - 11 * index for index in range(batch)]
    packed = backend.packed(lengths, lengths[::-1], heads=(6, 3), causal=True)
    calls = [(dense, "11"), (packed, "1H"), (dense, "B1"), (dense, "BH")]
    for seed, (case, leading) in enumerate(calls if features.biases else calls[:2]):
        case = with_sinks(with_features(case, features, seed))
        if features.biases:
            case = with_biases(case, features.biases, [leading] * len(features.biases))
        first = run(case) if seed else check(case)
        for _ in range(2):
            assert_identical(run(case), first)


@on_kernels(EVERYTHING, cpu=[], where=lambda backend: backend.deterministic)
def test_other_work_on_the_gpu_changes_nothing(backend):
    """With the SMs shared, blocks that waited for one another could wait for ever."""
    case = with_features(backend.case((6, 700), (6, 704), heads=(8, 2)), EVERYTHING)
    case = with_sinks(with_biases(case, EVERYTHING.biases, ["1H", "11"]))
    alone = run(case)
    matrix = torch.ones(4096, 4096, dtype=BF16, device=backend.device)
    torch.cuda.synchronize()
    results = []
    for priority in (0, -1, 0, -1):
        with torch.cuda.stream(torch.cuda.Stream(priority=priority)):
            matrix.cumsum(0)
            results.append(run(case))
    torch.cuda.synchronize()
    for result in results:
        assert_identical(result, alone)


@on(GPU_TILINGS[4])
def test_pytorchs_switch_is_the_default(backend):
    case = contended_cases(backend)[0]
    case.q.requires_grad_()
    unstated = case.but(options={"causal": True})
    texts = {
        choice: foveal.explain(*case.inputs, causal=True, deterministic=choice) for choice in (False, True)
    }
    assert texts[False] != texts[True]
    torch.set_deterministic_debug_mode("error")
    try:
        results = differentiate(unstated)
        assert foveal.explain(*case.inputs, causal=True) == texts[True]
    finally:
        torch.set_deterministic_debug_mode("default")
    assert foveal.explain(*case.inputs, causal=True) == texts[False]
    assert_identical(results, run(case))


@cpu_only
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("heads", [(1, 1), (4, 1), (6, 3)], ids=str)
@pytest.mark.parametrize("featured", [False, True], ids=["plain", "featured"])
def test_any_number_of_threads(backend, heads, deterministic, featured):
    case = backend.case((1, 500), (1, 600), heads, causal=True, deterministic=deterministic)
    if featured:
        case = with_sinks(with_biases(with_features(case, EVERYTHING), EVERYTHING.biases, ["11", "1H"]))
    results = []
    for threads in (1, 3, 8):
        with cpu_threads(threads):
            results.append(run(case))
            assert_identical(run(case), results[-1], repeatable(case))
    expected = Expected(case)
    for result in results:
        expected.check(result)
