"""The reference and the accuracy rule themselves: they agree with PyTorch, and they catch small faults."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, FP32
from support.cases import FORWARD, GRADIENTS, poisoned_allocations
from support.reference import rows_as_lse

each_dtype = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)


def rounded_reference(case):
    """The best results that the case's dtype can hold."""
    results = {name: target.exact.to(case.q.dtype) for name, target in Expected(case).targets.items()}
    return results | {"lse": rows_as_lse(Expected(case).targets["lse"].exact).float()}


def wrong_results(case, results):
    expected = Expected(case)
    wrong = set()
    for name, tensor in results.items():
        try:
            expected.check({name: tensor})
        except AssertionError:
            wrong.add(name)
    return wrong


def test_reference_agrees_with_pytorch_on_each_sequence():
    case = CPU.but(dtype=torch.float64, value_size=5).case(
        (30,), (2, 40), (4, 2), cu_seqlens_q=[1, 12, 29], starts_k=[3, 0], seqlens_k=[20, 33], window=(6, 2)
    )
    targets = Expected(case).targets
    for batch, (rows, keys) in enumerate([(slice(1, 12), slice(3, 23)), (slice(12, 29), slice(0, 33))]):
        q, k, v = (
            x.clone().requires_grad_() for x in (case.q[rows], case.k[batch, keys], case.v[batch, keys])
        )
        diagonal = len(k) - len(q)
        mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(diagonal + 2).triu(diagonal - 6)
        out = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True)
        out.transpose(0, 1).backward(case.grad_out[rows])
        scores = torch.einsum("ihd,jhd->ihj", q, k.repeat_interleave(2, 1)) / CPU.head_size**0.5
        lse = scores.masked_fill(~mask[:, None], -torch.inf).logsumexp(-1, keepdim=True)
        for name, at, value in [
            ("out", rows, out.transpose(0, 1)),
            ("lse", rows, lse),
            ("dq", rows, q.grad),
            ("dk", (batch, keys), k.grad),
            ("dv", (batch, keys), v.grad),
        ]:
            torch.testing.assert_close(targets[name].exact[at], value.detach(), rtol=1e-12, atol=1e-12)


@each_dtype
def test_the_floor_is_no_larger_than_the_rest_of_the_bound(dtype):
    expected = Expected(CPU.but(dtype=dtype, head_size=64).case((1, 200), (1, 200)))
    for name in ("out", *GRADIENTS):
        target = expected.targets[name]
        assert target.allowed.median() < 4 * target.plain_error.max(), name


@each_dtype
@pytest.mark.parametrize(
    "fault",
    [{"align": 1}, {"window": (99, 0)}, {"scale": 0.125 * 1.03}],
    ids=str,
)
def test_small_faults_are_caught_in_every_result(dtype, fault):
    case = CPU.but(dtype=dtype, head_size=64).case((1, 200), (1, 200), window=(100, 0), align=0)
    assert wrong_results(case, rounded_reference(case)) == set()
    assert wrong_results(case, rounded_reference(case.but(**fault))) == {*FORWARD, *GRADIENTS}


def test_fp32_must_really_be_fp32():
    case = CPU.case((1, 100), (1, 100))
    assert wrong_results(case, rounded_reference(case.but(k=case.k.half().float()))) >= {"out", *GRADIENTS}


@pytest.mark.parametrize("name", FORWARD + GRADIENTS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_element_that_is_not_finite_is_caught(name, value):
    case = CPU.case((1, 20), (1, 20))
    results = rounded_reference(case)
    results[name][0, 1, 1] = value
    assert wrong_results(case, results) == {name}


@pytest.mark.parametrize("name", FORWARD + GRADIENTS)
def test_padding_must_be_exact(name):
    case = CPU.but(dtype=BF16).case((2, 20), (2, 20), seqlens_q=[20, 0])
    results = rounded_reference(case)
    results[name][1, 1, 1] = -1e30 if name == "lse" else 1e-30
    assert wrong_results(case, results) == {name}


def test_huge_rows_do_not_loosen_the_bound_of_the_others():
    case = CPU.but(dtype=BF16).case((1, 20), (1, 20))
    ordinary = Expected(case).targets["out"].allowed[:, 1:]
    case.q[:, 0] *= 1e6
    assert (Expected(case).targets["out"].allowed[:, 1:] <= ordinary).all()


def test_a_failure_says_what_is_wrong_and_where():
    case = CPU.case((3, 200), (3, 50), heads=(4, 4))
    results = rounded_reference(case)
    results["dq"][1, 64:128, :, 8:16] += 0.5
    results["dq"][1, 199, 0, 8] = torch.nan
    with pytest.raises(AssertionError) as failure:
        Expected(case).check(results)
    for words in (
        "dq: 2049 of 57600 elements wrong, at batch 1, row 64-127,199, head all, channel 8-15",
        "largest finite error 0.5,",
        "1 of them NaN, at batch 1, row 199, head 0, channel 8",
        "out: right",
    ):
        assert words in str(failure.value)


def test_nan_is_not_identical_to_itself():
    results = {"out": torch.full((1, 1, 1, 1), torch.nan)}
    with pytest.raises(AssertionError, match="out: 1 of 1 elements differ"):
        assert_identical(results, results)


def test_poison_reaches_new_tensors(backend):
    with poisoned_allocations():
        assert torch.empty(99, device=backend.device).isnan().all()
        assert (torch.empty(99, dtype=torch.uint8, device=backend.device) == 0xFF).all()
