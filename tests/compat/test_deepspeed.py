"""foveal.compat.deepspeed. tests/compat/test_openfold.py runs it under a real model."""

import math

import pytest
import torch

from foveal.compat import deepspeed
from support import evoformer
from support.backends import cpu_only
from support.evoformer import BOTH_LEARNED, KEY, MASKED, PAIR, on_variants, rows_case

SQUARE = (37, 37)


def by_position(biases):
    """(bias1, bias2), with None for one that is absent."""
    return [next((x for x in biases if (x.shape[-2] == 1) == is_key), None) for is_key in (True, False)]


def listed(q, k, v, biases, scale):
    given = by_position(biases)
    while given and given[-1] is None:
        given.pop()
    before = list(given)
    out = deepspeed.DS4Sci_EvoformerAttention(q, k, v, given)
    assert len(given) == len(before)
    return out


def applied(q, k, v, biases, scale):
    return deepspeed.EvoformerFusedAttention.apply(q, k, v, *by_position(biases))


def explicit_passes(case, wanted=(True, True)):
    biases = [case.q.new_empty(0) if bias is None else bias for bias in by_position(case.biases)]
    out, lse = deepspeed._attention(*case.inputs, *biases)
    return out, lse, deepspeed.attention_bwd(case.grad_out, *case.inputs, out, lse, *biases, *wanted)


def judge_explicit_passes(case):
    out, _, grads = explicit_passes(case)
    names = ["dq", "dk", "dv", *case.learned()]
    evoformer.judge(case, {"out": out} | dict(zip(names, [x for x in grads if x.numel()], strict=True)))


@on_variants(BOTH_LEARNED)
def test_both_biases_with_a_padded_row(backend, biases):
    case = rows_case(backend.but(dtype=torch.bfloat16), biases, lengths=SQUARE)
    case.biases[0][1, 2] = MASKED
    evoformer.check(case, listed)
    judge_explicit_passes(case)


@cpu_only
@pytest.mark.parametrize("biases", [(), (KEY,), (PAIR,)], ids=str)
def test_absent_biases(backend, biases):
    case = rows_case(backend, biases, lengths=SQUARE)
    evoformer.check(case, listed)
    evoformer.check(case, applied)
    judge_explicit_passes(case)


@cpu_only
def test_the_limits_are_lifted(backend):
    evoformer.check(rows_case(backend.but(head_size=75), (KEY, PAIR), lengths=(3, 5)), applied)


@cpu_only
def test_the_lse_is_padded_with_infinity(backend):
    case = rows_case(backend, (KEY, PAIR), lengths=SQUARE)
    _, lse, _ = explicit_passes(case)
    logits = torch.einsum("bnihd,bnjhd->bnhij", case.q, case.k) / math.sqrt(24) + sum(case.biases)
    assert lse.shape == (6, 2, 64)
    torch.testing.assert_close(lse[..., :37], logits.logsumexp(-1).flatten(0, 1))
    assert lse[..., 37:].isposinf().all()


@cpu_only
def test_the_backward_follows_the_lse_that_it_is_given(backend):
    case = rows_case(backend, (), lengths=SQUARE)
    out, lse, grads = explicit_passes(case)
    halved = deepspeed.attention_bwd(case.grad_out, *case.inputs, out, lse + math.log(2), None, None)
    torch.testing.assert_close([2 * grad for grad in halved], list(grads))


@cpu_only
@pytest.mark.parametrize("wanted", [(True, False), (False, True)])
def test_an_unwanted_gradient_is_empty(backend, wanted):
    case = rows_case(backend, (KEY, PAIR), lengths=SQUARE)
    shapes = [bias.shape if is_wanted else (0,) for bias, is_wanted in zip(case.biases, wanted, strict=True)]
    assert [grad.shape for grad in explicit_passes(case, wanted)[2][3:]] == shapes


def test_refusals():
    q = torch.zeros(1, 2, 5, 2, 8)
    with pytest.raises(ValueError, match=r"biases\[1\] has shape \[1, 1, 2, 5, 4\]"):
        deepspeed.DS4Sci_EvoformerAttention(q, q, q, [None, torch.zeros(1, 1, 2, 5, 4)])
    with pytest.raises(ValueError, match=r"Q has shape \[2, 5, 2, 8\]"):
        deepspeed._attention(q[0], q[0], q[0], None, None)
    with pytest.raises(ValueError, match=r"lse has shape \[2, 2, 4\]"):
        deepspeed.attention_bwd(q, q, q, q, q, torch.zeros(2, 2, 4), None, None)
