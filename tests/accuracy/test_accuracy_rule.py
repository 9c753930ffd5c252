"""The reference and the accuracy rule themselves: they agree with PyTorch, and they catch small faults."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from foveal.masks import ColumnMask
from support import dropout
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, FP32
from support.cases import FORWARD, GRADIENTS, poisoned_allocations
from support.features import EVERYTHING, normal, with_biases, with_dropout, with_features, with_sinks
from support.reference import rows_as_lse

each_dtype = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)


def rounded_reference(case):
    """The best results that the case's dtype can hold."""
    exact = {name: target.exact for name, target in Expected(case).targets.items()}
    results = {name: tensor.to(case.q.dtype) for name, tensor in exact.items()}
    results |= {name: exact[name].to(x.dtype).reshape(x.shape) for name, x in case.learned().items()}
    return results | {"lse": rows_as_lse(exact["lse"]).float()}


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


def test_reference_agrees_with_a_direct_formula_for_every_feature():
    case = CPU.but(dtype=torch.float64).case((2, 6), (2, 9), (4, 2), softcap=1.5, lse_gradient=True)
    hidden = torch.tensor([[[[j - 6, j - 4, 5, 5 + head] for j in range(9)] for head in range(2)]])
    slopes = torch.tensor([0.5, 0.25, 0.125, 1.0])
    case = with_dropout(with_sinks(case), 0.25).but(
        column_mask=ColumnMask(hidden.int(), causal=True, align="bottom_right"),
        mask=normal(case, "B1QK") > -1,
        bias=(normal(case, "HQK", seed=1), normal(case, "B11K", seed=2)),
        alibi_slopes=slopes,
        alibi_distance="sqrt",
    )
    case = case.with_leaves()
    keep = dropout.keep_mask((2, 4, 6, 9), 0.25, case.options["rng_state"], "cpu")
    outs, loss = torch.zeros_like(case.q), 0
    for b, h, i in torch.ones(2, 4, 6).nonzero().tolist():
        total, out = case.options["sinks"][h].double().exp(), 0
        for j in range(i + 4):
            if j - 6 <= i < j - 4 or (h >= 2 and i == 5) or not case.options["mask"][b, 0, i, j]:
                continue
            score = 1.5 * (case.q[b, i, h] @ case.k[b, j, h // 2] / CPU.head_size**0.5 / 1.5).tanh()
            score = score - slopes[h].item() * abs(i + 3 - j) ** 0.5
            weight = (score + case.biases[0][h, i, j] + case.biases[1][b, 0, 0, j]).exp()
            total, out = total + weight, out + weight * keep[b, h, i, j] / 0.75 * case.v[b, j, h // 2]
        outs[b, i, h] = (out / total).detach()
        loss += (out / total * case.grad_out[b, i, h]).sum() + total.log() * case.grad_lse[b, h, i]
    loss.backward()
    leaves = dict(zip(GRADIENTS, case.inputs, strict=True)) | case.learned()
    targets = Expected(case).targets
    for name, value in ({"out": outs} | {name: leaf.grad for name, leaf in leaves.items()}).items():
        torch.testing.assert_close(targets[name].exact.reshape(value.shape).to(value.dtype), value)


def test_philox_gives_its_published_answer():
    """Random123's known answer for ten rounds, with the digits of pi as counter and key."""
    counter = torch.tensor([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]).unbind()
    words = dropout.philox(counter, 0x299F31D0_A4093822, rounds=10)
    assert [word.item() for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@each_dtype
@pytest.mark.parametrize(
    "fault",
    [{"softcap": 2.0}, {"alibi_distance": "sqrt"}, {"dropout_p": 0.3}, {"rng_state": (1, 2)}, {"mask": None}],
    ids=str,
)
def test_faults_in_features_are_caught_in_every_gradient(dtype, fault):
    case = with_features(
        CPU.but(dtype=dtype, head_size=64).case((2, 100), (2, 100), heads=(4, 4)), EVERYTHING
    )
    case = with_sinks(with_biases(case, EVERYTHING.biases, ["1H", "B1"])).but(softcap=3.0, dropout_p=0.2)
    assert wrong_results(case, rounded_reference(case)) == set()
    assert wrong_results(case, rounded_reference(case.but(**fault))) >= {"out", *GRADIENTS, *case.learned()}


@each_dtype
@pytest.mark.parametrize("pattern", ["BHQK", "1HQK", "B11K", "BHQ1", "H11"])
def test_a_summed_gradient_that_is_a_tenth_off_is_caught(dtype, pattern):
    case = with_sinks(CPU.but(dtype=dtype, head_size=64).case((2, 100), (2, 100), (4, 4), lse_gradient=True))
    case = case.but(bias=normal(case, pattern))
    results = {name: rounded_reference(case)[name] * 1.1 for name in case.learned()}
    assert wrong_results(case, results) == {"dbias0", "dsinks"}


def test_the_gradient_of_an_unused_bias_entry_must_be_exact():
    case = CPU.case((1, 20), (1, 20), causal=True)
    case = case.but(bias=normal(case, "QK"))
    results = rounded_reference(case)
    results["dbias0"][3, 4] = 1e-30
    with pytest.raises(AssertionError, match="dbias0 wrong at batch all, head all, query 3, key 4"):
        Expected(case).check(results)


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
