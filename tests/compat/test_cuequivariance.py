"""foveal.compat.cuequivariance. tests/compat/test_openfold.py runs it under a real model."""

import pytest
import torch

from foveal.compat.cuequivariance import triangle_attention
from support.backends import BF16, CPU, GPU, cpu_only, on

B, N, H, Q, K = 2, 3, 2, 20, 29


def inputs(backend):
    """q, k, v, bias and a mask that hides one whole row."""
    generator = torch.Generator().manual_seed(0)
    shapes = [*((B, N, H, rows, backend.head_size) for rows in (Q, K, K)), (B, 1, H, Q, K)]
    tensors = [torch.randn(shape, generator=generator).to(backend.device, backend.dtype) for shape in shapes]
    mask = torch.rand(B, N, 1, 1, K, generator=generator) < 0.7
    mask[1, 2] = False
    return *tensors, mask.to(backend.device)


def logits(q, k, bias, mask, scale=None):
    return ((scale or q.shape[-1] ** -0.5) * q @ k.mT + bias).where(mask, -1e9)


def formula(q, k, v, bias, mask):
    return logits(q, k, bias, mask).softmax(-1) @ v


def both_passes(attend, *arguments, dtype=None):
    leaves = [x.to(dtype).detach().requires_grad_() for x in arguments[:4]]
    out = attend(*leaves, *arguments[4:])
    return out, *torch.autograd.grad(out, leaves, leaves[0].detach().flip(-1))


@on(CPU.but(dtype=BF16), GPU.but(dtype=BF16, head_size=32))
def test_accuracy(backend):
    arguments = inputs(backend)
    ours, plain = (both_passes(attend, *arguments) for attend in (triangle_attention, formula))
    exact = both_passes(formula, *arguments, dtype=torch.float64)
    for result, yardstick, expected, factor in zip(ours, plain, exact, (2, 3, 3, 3, 3), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, BF16)
        assert (result - expected).abs().max() <= factor * (yardstick - expected).abs().max()
    assert (triangle_attention(*arguments) - exact[0]).abs().max() <= 2 * (plain[0] - exact[0]).abs().max()


@cpu_only
def test_the_mask_replaces_logits(backend):
    """Logits beyond 32 would show through an added -1e9."""
    q, k, v, bias, mask = inputs(backend)
    arguments = q, k, v, 50 * bias, mask
    results = both_passes(triangle_attention, *arguments)
    torch.testing.assert_close(results, both_passes(formula, *arguments), atol=1e-4, rtol=1e-4)
    assert not results[1][1, 2].any()
    assert not results[2][1, 2].any()
    torch.testing.assert_close(triangle_attention(*arguments)[1, 2], v[1, 2].mean(1, True).expand(-1, Q, -1))


@on(CPU, GPU.but(dtype=BF16, head_size=32))
@pytest.mark.parametrize("low", [-torch.inf, -1e30, -1e9])
def test_masked_keys_keep_their_logit_beside_a_bias_as_low_or_lower(backend, low):
    q, k, v, bias, mask = inputs(backend)
    bias = bias.float()
    bias[..., 3::4] = low
    bias[..., 5, :] = low
    arguments = q, k, v, bias, mask
    # In float32, as -1e9 there absorbs the dot product.
    expected = both_passes(formula, *arguments, dtype=torch.float32)
    results = both_passes(triangle_attention, *arguments)
    tolerance = 1e-5 if backend.dtype is torch.float32 else 0.1
    # In a tie, the masked keys' share is a constant, so only out and dv follow the formula.
    for index in (0, 3) if low == -1e9 else range(5):
        torch.testing.assert_close(results[index].float(), expected[index], atol=tolerance, rtol=tolerance)

    out, lse, largest = triangle_attention(*arguments, return_aux=True)
    torch.testing.assert_close(out[1, 2], v[1, 2].mean(1, True).expand(-1, Q, -1))
    assert out.transpose(2, 3).is_contiguous()
    scores = logits(q.float(), k.float(), bias, mask)
    torch.testing.assert_close((lse, largest), (scores.logsumexp(-1), scores.amax(-1)), atol=1e-3, rtol=1e-6)


@cpu_only
def test_a_mask_may_broadcast_along_any_axis(backend):
    q, k, v, bias, mask = inputs(backend)
    for part in mask[1:], mask[:, 2:], mask[..., :1]:
        torch.testing.assert_close(triangle_attention(q, k, v, bias, part), formula(q, k, v, bias, part))


@cpu_only
def test_a_gradient_for_v_alone(backend):
    q, k, v, bias, mask = inputs(backend)
    v.requires_grad_()
    grads = [torch.autograd.grad(f(q, k, v, bias, mask), v, q) for f in (triangle_attention, formula)]
    torch.testing.assert_close(*grads)


@cpu_only
def test_lse_and_max(backend):
    q, k, v, bias, mask = inputs(backend)
    out, lse, largest = triangle_attention(q.requires_grad_(), k, v, bias, mask, 0.3, return_aux=True)
    expected = logits(q, k, bias, mask, 0.3)
    torch.testing.assert_close(out, expected.softmax(-1) @ v)
    torch.testing.assert_close((lse, largest), (expected.logsumexp(-1), expected.amax(-1)))
    assert [x.requires_grad for x in (out, lse, largest)] == [True, False, False]


@cpu_only
def test_key_lengths(backend):
    q, k, v, bias, _ = inputs(backend)
    lengths = torch.tensor([[K, 1, 7], [K + 5, 12, 0]]).view(B, N, 1, 1, 1)
    results = triangle_attention(q, k, v, bias, return_aux=True, kv_lengths=lengths)
    expected = triangle_attention(q, k, v, bias, torch.arange(K) < lengths, return_aux=True)
    for result in expected:
        result[1, 2] = 0
    torch.testing.assert_close(results, expected)


@cpu_only
def test_other_forms_of_the_arguments(backend):
    q, k, v, bias, mask = inputs(backend)
    expected = formula(q, k, v, bias, mask)
    torch.testing.assert_close(triangle_attention(q[1], k[1], v[1], bias[1], mask[1]), expected[1:])
    torch.testing.assert_close(triangle_attention(q, k, v, bias.double(), 2.0 * mask), expected)
    torch.testing.assert_close(triangle_attention(q, k, v, bias), formula(q, k, v, bias, mask | True))
    with torch.autocast("cpu", BF16):
        cast = triangle_attention(q.requires_grad_(), k, v, bias, mask)
    assert torch.equal(cast, triangle_attention(q.to(BF16), k.to(BF16), v.to(BF16), bias, mask))


@cpu_only
def test_refusals(backend):
    q, k, v, bias, mask = inputs(backend)
    with pytest.raises(ValueError, match=r"mask has shape \[2, 3, 1, 1, 28\]"):
        triangle_attention(q, k, v, bias, mask[..., 1:])
    with pytest.raises(ValueError, match="mask and kv_lengths are both given"):
        triangle_attention(q, k, v, bias, mask, kv_lengths=mask.sum(-1, True))
    with pytest.raises(ValueError, match=r"q has shape .* at most five axes"):
        triangle_attention(q[None], k, v, bias)
    with pytest.raises(TypeError, match="bias has type NoneType"):
        triangle_attention(q, k, v, None)
