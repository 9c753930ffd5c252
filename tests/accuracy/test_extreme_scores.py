"""Scores may be huge, or all very negative."""

import pytest
import torch

from support.accuracy import Expected
from support.backends import BF16, CPU, GPU, GPU_TILINGS, each_dtype, each_tiling, on
from support.cases import check

each_wide_range = on(
    CPU.but(head_size=64), CPU.but(dtype=BF16, head_size=64), GPU.but(dtype=BF16), *GPU_TILINGS[1:4]
)


def small_integers(tensor):
    return (tensor * 1.5).round()


@each_wide_range
@pytest.mark.parametrize("key_sign", [1, -1])
@pytest.mark.parametrize("element", [133_120.0, 1e15])
@pytest.mark.one_gpu_case_in(2)
def test_one_huge_logit_gives_exactly_v(backend, element, key_sign):
    case = backend.case((1, 1), (1, 1))
    case = case.but(q=torch.full_like(case.q, element), k=torch.full_like(case.k, key_sign * element))
    results = check(case)
    assert torch.equal(results["out"], case.v)
    assert torch.equal(results["dv"], case.grad_out)


@each_tiling
@pytest.mark.parametrize("keys", [192, 65, 333])
@pytest.mark.one_gpu_case_in(2)
def test_very_negative_lse_on_a_partial_tile(backend, keys):
    case = backend.case((1, 192), (1, keys))
    check(case.but(q=torch.full_like(case.q, 4), k=torch.full_like(case.k, -4)))


@each_wide_range
@pytest.mark.parametrize("key_sign", [1, -1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.one_gpu_case_in(2)
def test_equal_huge_scores_share_the_weight(backend, key_sign, causal):
    """One float cannot hold both such a score and the log of the key count, yet dV needs both."""
    case = backend.case((1, 150), (1, 300), causal=causal)
    check(case.but(q=torch.full_like(case.q, 2.0**14), k=torch.full_like(case.k, key_sign * 2.0**14)))


@each_dtype
@pytest.mark.parametrize("offset", [2**11, -(2**11), 2**14, -(2**14), 2**20, -(2**20)])
def test_ordinary_scores_on_top_of_a_large_offset(backend, offset):
    """Every score is exact in fp32, whatever the order of summation."""
    case = backend.case((1, 140), (1, 300), scale=0.25, causal=True)
    q, k = small_integers(case.q), small_integers(case.k)
    # Two thirds of the rows carry the offset, so that both kinds share each tile.
    q[..., 0] = (offset / 2**9) * (torch.arange(140, device=backend.device) % 3 > 0)[:, None]
    k[..., 0] = 2**11
    results = check(case.but(q=q, k=k))
    if backend.dtype != torch.float32:
        # Plain PyTorch rounds such scores away, but a softmax does not depend on the offset at all.
        q[..., 0] = 0
        Expected(case.but(q=q, k=k)).check({name: results[name] for name in ("out", "dv")})


@each_tiling
@pytest.mark.parametrize("last", [-96, -40, 0])
def test_scores_that_outgrow_those_of_the_last_keys(backend, last):
    """Tiles come last to first, so the reference must rise, even while every score is negative."""
    case = backend.case((1, 70), (1, 640), scale=0.125)
    q, k = case.q.clone(), case.k.clone()
    q[..., 0] = 8
    k[..., 0] = (last + 16 * (torch.arange(639, -1, -1, device=backend.device) // 128))[:, None]
    check(case.but(q=q, k=k))


@each_wide_range
@pytest.mark.parametrize("scale", [None, 0.3])
def test_huge_scores_pick_one_key(backend, scale):
    case = backend.case((1, 200), (1, 333), scale=scale)
    chosen = torch.arange(200, device=backend.device) * 5 % 333
    k = case.k.sign() * 2.0**12
    results = check(case.but(q=k[:, chosen], k=k))
    assert torch.equal(results["out"], case.v[:, chosen])
