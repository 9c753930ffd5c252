"""foveal.compat.megatron, alone and under Megatron-core's FusedScaleMaskSoftmax."""

import sys
import warnings
from unittest import mock

import pytest
import torch

import foveal.compat
from foveal._operations import _softmax
from foveal.compat import megatron
from support.backends import BF16, CPU, GPU, on
from support.softmax import KEYS, ODD_KEYS, assert_right, random_scores


def both_passes(module, scores, *mask):
    scale, grad_out = torch.tensor([scores.scale])[0], scores.grad_out.clone()
    out = module.forward(scores.x, *mask, scale)
    grad_x = module.backward(grad_out, out, scale)
    assert torch.equal(grad_out, scores.grad_out)
    return out, grad_x


@pytest.mark.parametrize("name", ["scaled_masked_softmax_cuda", "generic_scaled_masked_softmax_cuda"])
def test_the_masked_modules(backend, name):
    """Rows: usual, wholly hidden, so low that the fill takes weight, and far lower with nothing hidden."""
    scores = random_scores(backend, (2, 3, 4, ODD_KEYS), "heads", scale=1.0)
    mask = scores.hidden.byte()
    mask[:, :, 0, :9], mask[:, :, 1], mask[:, :, 3] = 2, 1, 0
    scores.x[:, :, 2], scores.x[:, :, 3] = -9992, -20_000
    blank = mask.new_tensor([False, True, False, name.startswith("generic")])[:, None]
    filled = scores.but(x=scores.x.masked_fill(mask == 1, -10_000), hidden=blank)
    assert_right(filled, *both_passes(getattr(megatron, name), scores, mask))


def test_the_plain_module(backend):
    scores = random_scores(backend, (2, 3, 1, KEYS), None)
    assert_right(scores, *both_passes(megatron.scaled_softmax_cuda, scores))


def test_the_triangular_module(backend):
    scores = random_scores(backend, (3, KEYS, KEYS), None, causal=True)
    assert_right(scores, *both_passes(megatron.scaled_upper_triang_masked_softmax_cuda, scores))


@pytest.mark.parametrize(
    ("keys", "rows"), [(1, 256), (3, 64), (16, 16), (17, 8), (128, 8), (129, 4), (16384, 4)]
)
def test_get_batch_per_block(keys, rows):
    assert megatron.scaled_masked_softmax_cuda.get_batch_per_block(7, keys, 3, 5) == rows


def test_refusals():
    x = torch.zeros(1, 1, 4, 4)
    with pytest.raises(
        TypeError, match="scale_factor is a tensor; it must be a float, or a tensor that holds one"
    ):
        megatron.scaled_softmax_cuda.forward(x, torch.ones(2))
    with pytest.raises(TypeError, match="scale_factor is None"):
        megatron.scaled_softmax_cuda.backward(x, x, None)


@pytest.fixture
def fused_softmax(monkeypatch):
    for name in megatron.__all__:
        monkeypatch.setitem(sys.modules, name, None)
    foveal.compat.install("megatron")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("megatron.core.fusions.fused_softmax")


@on(CPU.but(dtype=BF16), GPU)
@pytest.mark.parametrize(("kind", "mask"), [("causal", None), ("padding", "heads"), ("padding", None)])
def test_megatron_core_with_fusion_on_and_off(backend, fused_softmax, kind, mask):
    scores = random_scores(backend, (2, 2, KEYS, KEYS), mask, causal=kind == "causal")

    def run(fusion, hidden):
        layer = fused_softmax.FusedScaleMaskSoftmax(
            input_in_fp16=backend.dtype != BF16,
            input_in_bf16=backend.dtype == BF16,
            attn_mask_type=fused_softmax.AttnMaskType[kind],
            scaled_masked_softmax_fusion=fusion,
            mask_func=lambda x, hidden: x.masked_fill(hidden, -10_000),
            softmax_in_fp32=True,
            scale=scores.scale,
        )
        x = scores.x.detach().requires_grad_()
        with mock.patch.object(_softmax, "forward", wraps=_softmax.forward) as spy:
            out = layer(x, hidden)
        assert spy.call_count == fusion
        return out.detach(), *torch.autograd.grad(out, x, scores.grad_out)

    (out, grad_x), (plain_out, plain_grad_x) = run(True, scores.hidden), run(False, ~scores.visible())
    assert_right(scores, out, grad_x)
    eps = torch.finfo(backend.dtype).eps
    torch.testing.assert_close(out, plain_out, rtol=eps, atol=1e-7)
    # The fused backward starts from the rounded weights.
    assert (grad_x - plain_grad_x).float().norm() <= 2 * eps * plain_grad_x.float().norm()
