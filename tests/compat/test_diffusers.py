"""foveal.compat.diffusers, under diffusers' own models."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from foveal import _native
from support.backends import cpu_only
from support.caches import each_fp8_backend
from support.drop_ins import check_drop_in
from support.ranks import WORLD, Processes
from support.switch import check_model, counted_passes, sharpened, switched_on

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compiler")]

B, TEXT, WIDTH = 2, 8, 16


@pytest.fixture(scope="module")
def diffusers():
    module = pytest.importorskip("diffusers")
    import foveal.compat.diffusers

    foveal.compat.diffusers.register()
    return module


@pytest.fixture
def dispatch(diffusers):
    with diffusers.attention_backend("foveal"):
        yield diffusers.models.attention_dispatch.dispatch_attention_fn


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def wan(diffusers):
    """Video, with self-attention and cross-attention in each block."""
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=4, attention_head_dim=12, num_layers=2, rope_max_seq_len=16, **sizes
    )
    inputs = normal(B, 4, 3, 8, 8), torch.tensor([10, 500]), normal(B, TEXT, WIDTH)
    return sharpened(model), lambda model, to: model(*map(to, inputs), return_dict=False)[0], 4


def flux(diffusers):
    """Images, with the text and the patches in one sequence."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        axes_dims_rope=(4, 6, 6),
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(5.0))
    inputs = normal(B, 20, 4), normal(B, TEXT, WIDTH), normal(B, WIDTH), torch.tensor([0.0, 0.0])
    inputs += places, torch.zeros(TEXT, 3)
    return sharpened(model), lambda model, to: model(*map(to, inputs)).sample, 2


def ltx(diffusers):
    """Video, with padded text."""
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        cross_attention_dim=24,
        num_layers=1,
        caption_channels=WIDTH,
    )
    real = torch.arange(TEXT) < torch.tensor([[TEXT], [3]])
    inputs = normal(B, 24, 4), normal(B, TEXT, WIDTH), torch.tensor([10, 500]), real
    return sharpened(model), lambda model, to: model(*map(to, inputs), num_frames=2, height=3, width=4)[0], 2


each_model = pytest.mark.parametrize("build", [wan, flux, ltx])


@each_model
def test_models(diffusers, backend, build):
    model, run, attentions = build(diffusers)
    check_model(backend, model, run, diffusers.attention_backend("foveal"), attentions)


@each_model
@each_fp8_backend
def test_models_in_fp8(diffusers, backend, build):
    model, run, attentions = build(diffusers)
    with torch.no_grad():
        expected = run(model, lambda x: x)
        model.to(backend.device)
        with (
            diffusers.attention_backend("foveal_fp8"),
            torch.autocast(backend.device.type, torch.float16),
            mock.patch.object(_native, "quantise", wraps=_native.quantise) as quantise,
        ):
            out = run(model, lambda x: x.to(backend.device))
    assert quantise.call_count == attentions
    assert torch.cosine_similarity(out.cpu().float().flatten(), expected.flatten(), 0) > 0.99


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float16])
def test_masked_padding_does_not_spoil_fp8(diffusers, dtype):
    q, k, v = normal(3, B, 60, 2, 32).to(torch.bfloat16 if dtype is torch.bool else dtype)
    k[:, 40:] = 300
    seen = (torch.arange(60) < 40).expand(B, 60)
    mask = seen if dtype is torch.bool else torch.where(seen, 0, torch.finfo(dtype).min).to(dtype)
    outs = []
    for name in "foveal", "foveal_fp8":
        with diffusers.attention_backend(name):
            outs.append(diffusers.models.attention_dispatch.dispatch_attention_fn(q, k, v, mask).float())
    assert (outs[1] - outs[0]).norm() < 0.06 * outs[0].norm()


def test_fp8_refuses_to_train(diffusers):
    model, run, _ = flux(diffusers)
    with diffusers.attention_backend("foveal_fp8"), pytest.raises(ValueError, match="has no backward"):
        run(model, lambda x: x)


def test_each_way_to_choose_it(diffusers):
    import foveal.compat.diffusers

    model, run, attentions = flux(diffusers)

    def forwards(model):
        with counted_passes() as passes, torch.no_grad():
            run(model, lambda x: x)
        return passes[0]

    foveal.compat.diffusers.register()
    assert forwards(model) == 0
    model.set_attention_backend("foveal")
    assert forwards(model) == forwards(copy.deepcopy(model)) == attentions
    model.reset_attention_backend()
    with diffusers.attention_backend("native"):
        assert forwards(model) == 0
        foveal.compat.diffusers.enable()
        assert forwards(model) == attentions
        model.set_attention_backend("native")
        assert forwards(model) == 0
    assert [name.value for name in diffusers.AttentionBackendName].count("foveal") == 1


@cpu_only
def test_a_model_compiles_whole(diffusers, backend):
    model, run, attentions = wan(diffusers)
    expected = run(model, lambda x: x)
    model.set_attention_backend("foveal")
    with counted_passes() as passes, torch.no_grad():
        out = run(torch.compile(model, fullgraph=True, backend="eager"), lambda x: x)
    torch.compiler.reset()
    assert passes == [attentions, 0]
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


def test_a_unet_has_no_back_ends_and_follows_the_sdpa_switch(diffusers, backend):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        layers_per_block=1,
        norm_num_groups=4,
        mid_block_type=None,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )
    inputs = normal(B, 4, 6, 6), torch.tensor([10, 500]), normal(B, TEXT, WIDTH)

    def run(model, to):
        return model(*map(to, inputs)).sample

    with diffusers.attention_backend("foveal"), counted_passes() as passes:
        run(sharpened(model), lambda x: x)
    assert passes == [0, 0]
    check_model(backend, model, run, switched_on(), 2)


def test_the_options_and_the_lse(dispatch, backend):
    def attend(q, k, v):
        options = {"is_causal": True, "scale": 0.7, "enable_gqa": True}
        out, lse = dispatch(q, k, v, **options, attention_kwargs={"return_lse": True})
        return out, lse.transpose(1, 2)

    check_drop_in(backend.case((2, 70), (2, 90), (4, 2), causal=True, align="top_left", scale=0.7), attend)


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("shape", [(B, 7), (5, 7), (1, 7), (3, 5, 7), (B, 1, 1, 7), (B, 3, 5, 7)], ids=str)
def test_masks_mean_what_they_do_to_the_native_back_end(dispatch, shape, boolean):
    q, k, v = 3 * normal(B, 5, 3, 8), *normal(2, 1, 7, 3, 8)
    mask = normal(*shape) > -0.5 if boolean else normal(*shape)
    torch.testing.assert_close(dispatch(q, k, v, mask), dispatch(q, k, v, mask, backend="native"))


def test_dropout(dispatch):
    q, k = normal(2, 1, 40, 2, 8)
    v = torch.eye(40)[None, :, None].expand(-1, -1, 2, -1)
    out = dispatch(q, k, v, dropout_p=0.25)
    assert 0.2 < (out == 0).float().mean() < 0.3
    torch.testing.assert_close(out, dispatch(q, k, v) * (out != 0) / 0.75)


def test_refusals(dispatch):
    x = normal(B, 5, 4, 8)
    for arguments, message in [
        ((x[0], x, x), r"query has shape \[5, 4, 8\]"),
        ((x, x[:, :, :2], x[:, :, :2]), "key has 2 heads and query has 4; set enable_gqa"),
        ((x, x, x, torch.ones(B, 5).long()), "attn_mask has dtype torch.int64"),
        (3 * [x.double()], "float64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            dispatch(*arguments)


@pytest.fixture(scope="module")
def ranks(diffusers, tmp_path_factory):
    with contextlib.closing(Processes(tmp_path_factory.mktemp("ranks"))) as processes:
        yield processes


def parallel_model(shape, name="foveal"):
    import diffusers

    import foveal.compat.diffusers

    foveal.compat.diffusers.register()
    model, run, _ = wan(diffusers)
    model.set_attention_backend(name)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("ring", "ulysses"))
    # diffusers takes the rank modulo the count of GPUs.
    with mock.patch("torch.accelerator.device_count", lambda: 1):
        model.enable_parallelism(config=diffusers.ContextParallelConfig(*shape, mesh=mesh))
    return model, run


def parallel_passes(_, shape):
    """Runs on each rank. The gradients are its terms."""
    model, run = parallel_model(shape)
    with counted_passes() as passes:
        out = run(model, lambda x: x)
        out.square().sum().backward()
    return out, model.blocks[0].attn1.to_k.weight.grad, model.blocks[0].attn1.to_q.weight.grad, passes


@pytest.mark.parametrize(("ring", "ulysses"), [(1, 4), (2, 2)])
def test_context_parallelism(diffusers, ranks, ring, ulysses):
    model, run, _ = wan(diffusers)
    expected = run(model, lambda x: x)
    expected.square().sum().backward()
    outs, *grads, passes = zip(*ranks.run(WORLD, parallel_passes, (ring, ulysses)), strict=True)
    torch.testing.assert_close(outs, WORLD * (expected,), atol=1e-4, rtol=1e-4)
    for terms, layer in zip(grads, (model.blocks[0].attn1.to_k, model.blocks[0].attn1.to_q), strict=True):
        assert (sum(terms) - layer.weight.grad).norm() <= 1e-4 * layer.weight.grad.norm()
    # In each of two blocks, a call for each step of the ring, and one for the text.
    assert passes == WORLD * (2 * [2 * (ring + 1)],)


def parallel_fp8(_):
    model, run = parallel_model((2, 2), "foveal_fp8")
    counted = mock.patch.object(_native, "quantise", wraps=_native.quantise)
    with torch.no_grad(), torch.autocast("cpu", torch.float16), counted as quantise:
        return run(model, lambda x: x), quantise.call_count


def test_context_parallelism_in_fp8(diffusers, ranks):
    model, run, _ = wan(diffusers)
    expected = run(model, lambda x: x)
    for out, calls in ranks.run(WORLD, parallel_fp8):
        assert calls == 6
        assert (out - expected).norm() < 0.01 * expected.norm()


def long_ring(_):
    model, run = parallel_model((WORLD, 1))
    out = run(model, lambda x: x)
    with pytest.raises(ValueError, match="ring_degree is 4"):
        out.sum().backward()
    return out


def test_a_ring_of_more_than_two_has_only_a_forward(diffusers, ranks):
    model, run, _ = wan(diffusers)
    expected = WORLD * (run(model, lambda x: x),)
    torch.testing.assert_close(ranks.run(WORLD, long_ring), expected, atol=1e-4, rtol=1e-4)


def test_what_context_parallelism_would_get_wrong_is_refused(diffusers, dispatch):
    x, mask = normal(B, 5, 4, 8).requires_grad_(), normal(B, 5)
    for degree, options, message in [
        ("ring_degree", {"attn_mask": mask}, "attn_mask is given"),
        ("ring_degree", {"dropout_p": 0.1}, "dropout_p is 0.1"),
        ("ulysses_degree", {"attn_mask": mask.clone().requires_grad_()}, "attn_mask requires grad"),
        ("ulysses_degree", {"attention_kwargs": {"return_lse": True}}, "return_lse is True"),
    ]:
        config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(**{degree: 2}))
        with pytest.raises(ValueError, match=message):
            dispatch(x, x, x, **options, parallel_config=config)
