"""The forward always repeats bit for bit, and so does a deterministic backward."""

import pytest
import torch

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, SM90_TILINGS, cpu_only, on
from support.cases import differentiate, repeatable, run


def contended_cases(backend):
    """Many key tiles add to each query's gradient, and several query heads to each key's."""
    length = 2000 if backend.is_gpu else 400
    return [
        backend.case((2, length), (2, length), heads=(8, 2), causal=True),
        backend.case((1, 130), (1, 3 * length), heads=(4, 1)),
        backend.packed([length, 5, length // 3], [length, 300, length // 2], heads=(4, 2), window=(300, 200)),
    ]


@on(CPU, CPU.but(deterministic=True), CPU.but(dtype=BF16, deterministic=True), *SM90_TILINGS)
def test_repeated_calls_agree(backend):
    for case in contended_cases(backend):
        first = run(case)
        for _ in range(3):
            assert_identical(run(case), first, repeatable(case))


@on(SM90_TILINGS[4])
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
def test_any_number_of_threads(backend, heads, deterministic):
    case = backend.case((1, 500), (1, 600), heads, causal=True, deterministic=deterministic)
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            results.append(run(case))
            assert_identical(run(case), results[-1], repeatable(case))
    finally:
        torch.set_num_threads(original)
    expected = Expected(case)
    for result in results:
        expected.check(result)
