"""Dropout: every back end and both passes drop the same positions, and the state follows PyTorch's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal._attention import _explicit, _materialise
from support import dropout, reference
from support.accuracy import Expected, assert_identical
from support.backends import CPU, FP32, GPU, cpu_only
from support.cases import FORWARD, check, check_same, differentiate, run
from support.explicit import both_passes
from support.features import (
    D64,
    D128,
    DROPOUT,
    EVERYTHING,
    RNG_STATE,
    Features,
    dropout_revealed,
    kept_by,
    on_kernels,
    on_pairs,
    with_dropout,
    with_features,
)
from support.strides import restride

each_tiling = on_kernels(DROPOUT)
one_tiling = on_kernels(DROPOUT, where=lambda backend: backend == GPU)

PROBABILITIES = [0.1, 0.5, 0.013, 0.97, 1e-7, 1 - 1e-7]


@each_tiling
@pytest.mark.parametrize("probability", PROBABILITIES)
@pytest.mark.one_gpu_case_in(2)
def test_both_passes_use_the_defined_mask(backend, probability):
    case = backend.case((2, 270), (2, 333), heads=(4, 2), causal=probability == 0.1, lse_gradient=True)
    # A gain of 65,536 must not take the results past fp16.
    shrink = 2.0**-8 if probability > 0.99 else 1
    check(with_dropout(case.but(v=case.v * shrink, grad_out=case.grad_out * shrink), probability))


@each_tiling
def test_positions_count_from_each_sequences_start(backend):
    packed = backend.packed([270, 0, 131, 5], [141, 9, 300, 70], window=(100, 30))
    padded = backend.case((3, 140), (3, 300), seqlens_q=[140, 9, 77], starts_k=[3, 131, 200])
    for case in (packed, padded):
        check(with_dropout(case, 0.013).with_padding(torch.nan))


@on_kernels(DROPOUT, cpu=[])
def test_blocks_take_several_tiles_each(backend):
    check(with_dropout(backend.case((4, 900), (4, 900), heads=(10, 5), causal=True), 0.1))


@each_tiling
def test_the_mask_read_from_the_output_is_that_of_the_backward(backend):
    case = dropout_revealed(backend, causal=True)
    results = run(case)
    keep = kept_by(results)
    Expected(case, keep).check(results)
    masks = keep.flatten(0, 1)
    assert len(masks.unique(dim=0)) == len(masks), "two heads or sequences have the same mask"


@one_tiling
@pytest.mark.parametrize("probability", [0.1, 0.17, 0.013, 0.9])
def test_the_rate_and_the_gain_are_those_asked_for(backend, probability):
    """With one key, whose value is 1, each output is 0 or the gain."""
    rows = 1 << (22 if backend.is_gpu else 17)
    case = with_dropout(backend.case((1, 1), (1, 1), heads=(1, 1), out_dtype=FP32), probability)
    q, v = case.q.expand(1, rows, 4, -1), torch.ones_like(case.v)
    out = foveal.attention(q, case.k, v, **case.options)[..., 0].double()
    assert abs(1 - 1 / out.max().item() - probability) <= 2**-16
    deviation = (probability * (1 - probability) / out.numel()) ** 0.5
    assert abs((out == 0).double().mean().item() - probability) <= 4 * deviation + 2**-16


@one_tiling
def test_probability_one_drops_everything(backend):
    results = check(with_dropout(backend.case((2, 140), (2, 200)), 1.0))
    assert [name for name, tensor in results.items() if tensor.any()] == ["lse"]


def test_probability_zero_changes_nothing_and_draws_nothing(backend):
    case = backend.case((2, 140), (2, 200))
    check_same(case, with_dropout(case, 0.0))
    draws = []
    for calls in (0, 1):
        torch.manual_seed(0)
        for _ in range(calls):
            foveal.attention(*case.inputs, dropout_p=0.0)
        draws.append(torch.rand(4, device=backend.device))
    assert torch.equal(*draws)


@one_tiling
@pytest.mark.parametrize(
    "state", [(0, 0), (-1, -1), (1 << 32, 1 << 32), (-(1 << 63), (1 << 63) - 1)], ids=str
)
def test_every_bit_of_the_state_counts(backend, state):
    case = with_dropout(backend.case((2, 70), (2, 90)), state=state)
    results = check(case)
    for same in (state, restride(case.options["rng_state"], steps={-1: 2}, offset=1)):
        assert_identical(run(case.but(rng_state=same)), results, FORWARD)


@one_tiling
def test_the_default_state_follows_manual_seed(backend):
    case = dropout_revealed(backend)

    def two_masks(seed):
        torch.manual_seed(seed)
        return torch.stack([kept_by(run(case, backward=False)) for _ in range(2)])

    first = two_masks(1)
    assert torch.equal(first, two_masks(1))
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[0], two_masks(2)[0])


@one_tiling
def test_each_backward_uses_its_own_forwards_mask(backend):
    cases = [dropout_revealed(backend).with_leaves() for _ in range(2)]
    outs = [foveal.attention(*case.inputs, **case.options) for case in cases]
    for case, out in zip(cases, outs, strict=True):
        out.backward(case.grad_out)
        results = {"out": out, "dq": case.q.grad, "dk": case.k.grad, "dv": case.v.grad}
        Expected(case, kept_by(results)).check(results)


@one_tiling
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    case = dropout_revealed(backend).with_leaves()
    out = checkpoint(
        lambda *inputs: foveal.attention(*inputs, **case.options), *case.inputs, use_reentrant=reentrant
    )
    out.backward(case.grad_out)
    results = {"out": out, "dq": case.q.grad, "dk": case.k.grad, "dv": case.v.grad}
    Expected(case, kept_by(results)).check(results)


@cpu_only
def test_a_state_advanced_before_the_backward_is_noticed(backend):
    def attend(*inputs, **options):
        results = foveal.attention(*inputs, **options)
        options["rng_state"].add_(1)
        return results

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate(with_dropout(backend.case((1, 9), (1, 9))), attend)


@each_tiling
@pytest.mark.parametrize("origin", [(3, 5, 0, 0), (0, 0, 48, 208), (70_000, 1, 1 << 20, 16)], ids=str)
@pytest.mark.one_gpu_case_in(2)
def test_origin_moves_the_mask(backend, origin):
    case = with_dropout(backend.case((2, 270), (2, 150), heads=(4, 2), align=0))
    keep = dropout.keep_mask((2, 4, 270, 150), 0.2, RNG_STATE, backend.device, origin)
    Expected(case, keep).check(both_passes(case, origin=origin))


@cpu_only
def test_explicit_refusals(backend):
    inputs = backend.case((1, 9), (1, 9)).inputs
    with pytest.raises(ValueError, match="rng_state"):
        _explicit.forward(*inputs, dropout_p=0.1)
    with pytest.raises(ValueError, match=r"origin.*multiples of 16"):
        _explicit.forward(*inputs, dropout_p=0.1, rng_state=RNG_STATE, align=0, origin=(0, 0, 0, 8))


@pytest.mark.parametrize("probability", [0.0, 0.1, 0.013, 1.0])
def test_materialised_keep_mask(backend, probability):
    state = backend.indices(RNG_STATE, torch.int64)
    for shape in ((2, 3, 131, 203), (1, 1, 1, 1), (2, 0, 5, 7)):
        keep = _materialise.keep_mask(shape, probability, state, backend.device)
        assert (keep.dtype, keep.device) == (torch.bool, backend.device)
        assert torch.equal(keep, dropout.keep_mask(shape, probability, state, backend.device))


@on_pairs([EVERYTHING], cpu=[CPU], where=lambda backend: backend in (D64, D128))
@pytest.mark.parametrize("featured", [False, True], ids=["plain", "featured"])
def test_materialised_probabilities(backend, features, featured):
    case = backend.case((2, 140), (2, 203), heads=(4, 2), causal=True, seqlens_q=[140, 77], starts_k=[0, 9])
    case = with_features(case, features if featured else Features(), seed=3).with_padding(torch.nan)
    queries, keys = reference.layouts(case.q, case.k, case.options)
    q, k = queries.gather(case.q), keys.gather(case.k).repeat_interleave(2, 1)
    batch = reference.Batch.of(case.q, queries, keys, case.options)
    exact = reference.formula(q, k, k, q, q[..., :1], batch, torch.float64).weights

    probabilities = _materialise.probabilities(case.q, case.k, **case.options)
    assert probabilities.dtype == FP32
    # They are as accurate as the LSE that they are divided by.
    torch.testing.assert_close(probabilities.double(), exact, rtol=2e-3, atol=1e-30)


def test_the_defined_mask_is_unbiased_and_uncorrelated():
    for probability in (0.1, 0.013):
        keep = dropout.keep_mask((2, 4, 256, 256), probability, RNG_STATE, "cpu").double()
        share = 1 / dropout.gain_for(probability)
        centred = (keep - share) / (share * (1 - share)) ** 0.5
        later = dropout.keep_mask(keep.shape, probability, (RNG_STATE[0], RNG_STATE[1] + 1), "cpu")
        later = later.double() - share
        neighbours = [centred.roll(step, axis) for axis in (2, 3) for step in (1, 8, 16)]
        neighbours += [centred.roll(1, 0), centred.roll(1, 1), later / later.std(), torch.ones(())]
        for neighbour in neighbours:
            assert (centred * neighbour).mean().abs() < 5 / keep.numel() ** 0.5
