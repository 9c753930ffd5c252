"""Heads of over 256 channels, which Hopper gives to kernels of their own."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from support.accuracy import Expected, assert_identical
from support.backends import BF16, CPU, FP16, GPU_BACKEND, Backend, on
from support.caches import E5M2, FP8, cached, paged, quantised
from support.cases import check, check_same, poisoned_allocations, run
from support.features import COLUMNS, EVERYTHING, SOFTCAP, with_features, with_sinks
from support.hard_inputs import HARD_INPUTS, with_peaks
from support.key_indices import CPU_LATENT, GPU_LATENT, indexed, latent, with_unnamed_keys_spoilt

D320, D512 = Backend(GPU_BACKEND, FP16, 320), Backend(GPU_BACKEND, BF16, 512)
each_latent_backend = on(CPU_LATENT, GPU_LATENT)


def judge(case):
    """`check`, less its second run with long padding, since that chooses no other kernel here."""
    results = run(case)
    Expected(case).check(results)
    return results


def in_pages(case, page_size):
    return latent(paged(case, page_size))


@on(
    D320,
    D512,
    GPU_LATENT,
    D320.but(head_size=264),
    D320.but(head_size=300, value_size=140),
    D320.but(head_size=192, value_size=448),
)
def test_head_sizes(backend):
    judge(backend.case((2, 70), (2, 150), (4, 2), causal=True, lse_gradient=True))


@on(D320, D512)
@pytest.mark.parametrize("inputs", HARD_INPUTS)
def test_hard_inputs(backend, inputs):
    judge(HARD_INPUTS[inputs](backend.case((1, 130), (1, 260), (2, 1))))


LAYOUTS = {
    "packed": lambda backend: backend.packed([65, 0, 3, 90], [140, 9, 0, 70], (4, 2), causal=True),
    "padded": lambda backend: backend.case(
        (3, 70), (3, 160), (4, 2), seqlens_q=[70, 0, 2], starts_k=[7, 0, 20], seqlens_k=[150, 60, 11]
    ),
    "window": lambda backend: backend.case((2, 90), (2, 300), (4, 2), window=(70, 2)),
}


@on(D320, D512)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    judge(with_sinks(LAYOUTS[layout](backend)).with_padding(math.nan))


@on(D512, GPU_LATENT)
def test_keys_behind_the_window_are_padding(backend):
    case = backend.case((1, 20), (1, 300), (4, 1), window=(70, 0))
    k, v = case.k.clone(), case.v.clone()
    k[:, :210] = v[:, :210] = math.nan
    as_held = latent if backend.value_size else lambda case: case
    Expected(as_held(case)).check(run(as_held(case.but(k=k, v=v))))


@on(D320)
@pytest.mark.parametrize("features", [COLUMNS, SOFTCAP, EVERYTHING], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_features(backend, features, seed):
    judge(with_features(backend.case((2, 100), (2, 170), (4, 2)), features, seed))


@on(D512.but(deterministic=True))
def test_the_backward_repeats(backend):
    case = backend.case((1, 200), (1, 200), (4, 2), causal=True)
    check_same(case, case)


@on(D320)
@pytest.mark.parametrize("rows", [(3, 1500), (1500, 3)], ids=["few-queries", "few-keys"])
def test_split_tiles(backend, rows):
    judge(backend.case((1, rows[0]), (1, rows[1]), (2, 1)))


@on(D320)
def test_a_row_longer_than_a_chunk_of_the_sum(backend):
    # So many tiles that none is split.
    case = backend.case((70, 1), (1, 2200), (2, 2)).forward_only()
    k, v = (x.expand(70, -1, -1, -1) for x in (case.k, case.v + 1))
    judge(with_peaks(case.but(k=k, v=v)))


@on(D512, GPU_LATENT)
def test_values_that_are_keys_in_training(backend):
    judge(latent(backend.case((2, 40), (2, 150), (8, 1), causal=True)))


@on(GPU_LATENT)
@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize(("queries", "heads"), [(1, 16), (2, 128), ([1, 9, 0], 20)], ids=str)
def test_a_latent_cache(backend, page_size, queries, heads):
    judge(with_sinks(in_pages(cached(backend, queries, [700, 65, 1], (heads, 1)), page_size)))


@on(D512)
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_cache_with_values_of_its_own(backend, page_size):
    judge(paged(cached(backend, [1, 40], [500, 130], (8, 2), window=(200, 0)), page_size))


@on(D320.but(dtype=BF16), GPU_LATENT)
@pytest.mark.parametrize("fp8", [FP8, E5M2], ids=["e4m3", "e5m2"])
def test_an_fp8_cache(backend, fp8):
    case = quantised(paged(cached(backend, 2, [300, 70], (16, 1))), dtype=fp8)
    judge(latent(case.but(v_scale=case.options["k_scale"])) if backend.value_size else case)


@on(GPU_LATENT)
def test_the_largest_score(backend):
    case = in_pages(with_peaks(cached(backend, 2, [900, 65], (16, 1))), 64)
    out, largest = foveal.attention(*case.inputs, return_max=True, **case.options)
    assert torch.equal(out, run(case)["out"])
    top_score = Expected(case).top_score[..., 0].transpose(1, 2)
    torch.testing.assert_close(largest.double(), top_score, atol=1e-3, rtol=1e-5)


@each_latent_backend
@pytest.mark.parametrize("heads", [1, 16, 96, 128])
@pytest.mark.parametrize("count", [0, 33, 200])
def test_named_keys(backend, heads, count):
    judge(latent(with_sinks(indexed(backend.case((2, 3), (2, 90), (heads, 1), causal=True), count))))


@on(GPU_LATENT, D512)
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_keys_that_no_index_names_are_padding(backend, layout):
    sizes = {
        "packed": backend.packed([3, 0, 2, 4], [140, 9, 0, 70], (32, 2), causal=True),
        "padded": backend.case(
            (3, 3), (3, 160), (32, 2), seqlens_q=[3, 0, 2], starts_k=[7, 0, 20], seqlens_k=[150, 60, 11]
        ),
    }
    case = indexed(sizes[layout], 20).with_padding(math.nan)
    Expected(latent(case)).check(run(latent(with_unnamed_keys_spoilt(case))))


@on(GPU_LATENT)
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.25, "rng_state": (1, 2)}], ids=["plain", "dropout"])
def test_named_keys_with_values_of_their_own(backend, options):
    judge(indexed(backend.case((1, 3), (1, 90), (16, 1), **options), 70))


@on(GPU_LATENT)
def test_a_view_of_k_gives_the_bits_of_a_copy(backend):
    case = latent(backend.but(deterministic=True).case((1, 9), (1, 150), (8, 1)))
    assert_identical(run(case), run(case.but(v=case.v.clone())))


@on(GPU_LATENT)
def test_a_long_list_is_split_unless_its_bits_must_not_change(backend):
    case = in_pages(indexed(cached(backend, 1, [400, 90], (16, 1)), 700), 16)
    judge(case)
    invariant = case.but(batch_invariant=True)
    longer = torch.nn.functional.pad(case.options["key_indices"], (0, 5000), value=-1)
    assert_identical(run(invariant.but(key_indices=longer)), judge(invariant))


@on(GPU_LATENT)
def test_an_index_past_the_end_spoils_its_sequence(backend):
    case = latent(indexed(backend.case((3, 2), (3, 50), (16, 1), seqlens_k=[50, 30, 50]), 20))
    faulty = case.options["key_indices"].clone()
    faulty[1, 1, 0, 7] = 30
    clean, spoilt = run(case), run(case.but(key_indices=faulty))
    for name, result in spoilt.items():
        assert result[1].isnan().all(), name
        torch.testing.assert_close(result[::2], clean[name][::2])


def gradients_through_a_slice(case, watch=lambda v: None):
    q, k = (x.detach().requires_grad_() for x in case.inputs[:2])
    v = k[..., : case.v.shape[-1]]
    watch(v)
    with poisoned_allocations():
        foveal.attention(q, k, v, **case.options).backward(case.grad_out)
    return q.grad, k.grad, v


@on(CPU_LATENT, GPU_LATENT, GPU_LATENT.but(dtype=FP16), D512)
@pytest.mark.parametrize("scale", [None, -1.5 / 32, 1e-5])
def test_named_keys_sum_both_gradients_in_one(backend, scale):
    case = latent(indexed(backend.case((2, 5), (2, 90), (64, 1), scale=scale), 100))
    grad_q, grad_k, _ = gradients_through_a_slice(case)
    expected = Expected(case)
    expected.check({"dq": grad_q})
    of_k, of_v = expected.targets["dk"], expected.targets["dv"]

    def both(name):
        return getattr(of_k, name) + torch.nn.functional.pad(
            getattr(of_v, name), (0, backend.head_size - 512)
        )

    assert ((grad_k - both("exact")).abs() <= both("allowed")).all()


@on(CPU.but(value_size=16))
def test_a_slice_that_is_watched_keeps_its_own_gradient(backend):
    case = latent(indexed(backend.case((2, 5), (2, 90), (4, 1)), 30))
    seen = []
    _, together, _ = gradients_through_a_slice(case)
    _, apart, v = gradients_through_a_slice(case, torch.Tensor.retain_grad)
    gradients_through_a_slice(case, lambda v: v.register_hook(seen.append))
    assert torch.equal(together, apart)
    assert_identical({"dv": v.grad}, run(case), ["dv"])
    assert torch.equal(*seen, v.grad)


@on(CPU.but(value_size=16))
@pytest.mark.parametrize("with_k", [False, True])
def test_a_slice_can_be_asked_for_its_gradient(backend, with_k):
    case = latent(indexed(backend.case((1, 5), (1, 20), (4, 1)), 9))
    k = case.k.detach().requires_grad_()
    v = k[..., :16]
    loss = (foveal.attention(case.q, k, v, **case.options) * case.grad_out).sum() + v.sum()
    assert torch.equal(torch.autograd.grad(loss, [v, k][: 1 + with_k])[0], run(case)["dv"] + 1)


@on(CPU.but(value_size=16))
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_hook_outlives_its_slice(backend, checkpointed):
    case = latent(indexed(backend.case((1, 5), (1, 20), (4, 1)), 9))
    seen = []

    def layer(k):
        v = k[..., :16]
        out = foveal.attention(case.q, k, v, **case.options)
        v.register_hook(seen.append)
        return out

    k = case.k.detach().requires_grad_()
    out = checkpoint(layer, k, use_reentrant=False) if checkpointed else layer(k)
    out.backward(case.grad_out)
    assert torch.equal(*seen, run(case)["dv"])


@on(CPU.but(value_size=16))
@pytest.mark.parametrize("whole", [False, True])
def test_a_slice_that_nobody_holds_gets_no_gradient_of_its_own(backend, whole):
    case = latent(indexed(backend.case((1, 5), (1, 20), (4, 1)), 9))
    k = case.k.detach().requires_grad_()
    out = foveal.attention(case.q, k, k[..., :16], **case.options)
    returned = []
    out.grad_fn.register_hook(lambda grads, _: returned.extend(grads))
    out.backward(case.grad_out, inputs=None if whole else [k])
    assert returned[1] is not None
    assert returned[2] is None


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ((576, 576), {}, "at most 512"),
        ((320, 64), {}, "over 128"),
        ((512, 512), {"batch_invariant": True}, "batch_invariant"),
    ],
)
@pytest.mark.gpu
def test_what_hopper_leaves_to_sm80(sizes, options, reason):
    case = Backend("sm80", BF16, *sizes).case((1, 1), (1, 9), (2, 1), **options).forward_only()
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    assert reason in foveal.explain(*case.inputs, **case.options).partition("\n")[0]
    check(case)
    with foveal.use_backend("sm90"), pytest.raises(ValueError, match=reason):
        run(case)
