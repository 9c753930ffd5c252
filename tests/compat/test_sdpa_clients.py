"""`install("sdpa")` under PyTorch's own layers and under timm."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from support.switch import check_model, counted_passes, reasons, sharpened, switched_on, with_torchscript

B, L, H = 3, 11, 2
PADDING = torch.arange(L) >= torch.tensor([[L], [4], [7]])
FUTURE = torch.ones(L, L, dtype=torch.bool).triu(1)
MASKS = {
    "none": (None, None),
    "padding": (None, PADDING),
    "holes": (None, PADDING.roll(-2, 1)),
    "causal": (FUTURE, None),
    "both": (FUTURE, PADDING),
}
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
each_mode = pytest.mark.parametrize("training", [True, False], ids=["training", "fast path"])


def tokens(backend, length=L):
    return torch.randn(B, length, H * backend.head_size, generator=torch.Generator().manual_seed(length))


def encoder(backend, activation="gelu"):
    # With ReLU, one rounding that flips a unit would outweigh all other errors of the gradient.
    layer = nn.TransformerEncoderLayer(H * backend.head_size, H, 32, 0.0, activation, batch_first=True)
    return sharpened(nn.TransformerEncoder(layer, 2))


def multihead(backend, **options):
    return sharpened(nn.MultiheadAttention(H * backend.head_size, H, **options))


def fast_paths(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        out = run()
    return out, sum(event.name == "aten::_native_multi_head_attention" for event in profile.events())


@each_mode
@pytest.mark.parametrize("masks", MASKS)
def test_multihead_attention(backend, masks, training):
    @torch.set_grad_enabled(training)
    def run(model, to):
        x, (mask, padding) = to(tokens(backend)), (m if m is None else to(m) for m in MASKS[masks])
        out, count = fast_paths(lambda: model(x, x, x, padding, need_weights=False, attn_mask=mask)[0])
        assert count == (not training)
        return out

    check_model(backend, multihead(backend, batch_first=True).train(training), run, switched_on(), 1)


def test_cross_attention_with_rows_first_and_extra_keys(backend):
    def run(model, to):
        x, memory = (to(tokens(backend, length)).transpose(0, 1) for length in (5, L))
        return model(x, memory, memory, to(PADDING), need_weights=False)[0]

    check_model(backend, multihead(backend, add_bias_kv=True, add_zero_attn=True), run, switched_on(), 1)


@torch.no_grad()
def test_a_fast_path_row_that_sees_no_key_gives_the_projections_bias(backend):
    model = multihead(backend, batch_first=True).to(backend.device, backend.dtype).eval()
    x = tokens(backend).to(backend.device, backend.dtype)
    with switched_on():
        out, _ = model(x, x, x, x.new_ones(B, L, dtype=torch.bool), need_weights=False)
    assert torch.equal(out, model.out_proj.bias.expand_as(out))


@torch.no_grad()
def test_weights_come_from_pytorch(backend):
    model = multihead(backend, batch_first=True).to(backend.device, backend.dtype).eval()
    x = tokens(backend).to(backend.device, backend.dtype)
    expected = model(x, x, x)
    with switched_on() as calls:
        torch.testing.assert_close(model(x, x, x), expected, rtol=0, atol=0)
    assert reasons(calls) == ["need_weights is True"]


@each_mode
@pytest.mark.parametrize("masks", MASKS)
def test_transformer_encoder(backend, masks, training):
    """With padding alone, the fast path makes a nested tensor, and gives zeros in the padding."""

    @torch.set_grad_enabled(training)
    def run(model, to):
        arguments = (x if x is None else to(x) for x in (tokens(backend), *MASKS[masks]))
        out, count = fast_paths(lambda: model(*arguments))
        assert count == (0 if training else 2)
        return out

    check_model(backend, encoder(backend).train(training), run, switched_on(), 2)


def test_the_fast_path_adds_a_float_mask_as_training_does(backend):
    # On a GPU, PyTorch's fast path only approximates GELU.
    model = encoder(backend, "relu").to(backend.device).eval()
    x, bias = tokens(backend).to(backend.device), torch.randn(L, L, device=backend.device)
    expected = model(x, bias)
    with switched_on() as calls, torch.no_grad():
        torch.testing.assert_close(model(x, bias), expected, atol=1e-4, rtol=1e-4)
    assert reasons(calls) == [None, None]


@pytest.mark.slow
@pytest.mark.xdist_group("compiler")
@each_mode
@pytest.mark.parametrize("compiler", [with_torchscript("script"), "compile"])
def test_a_compiled_encoder(backend, compiler, training):
    model = encoder(backend).to(backend.device).train(training)
    x = tokens(backend).to(backend.device)
    with torch.set_grad_enabled(training):
        expected = model(x)
        with switched_on():
            if compiler == "script":
                model = torch.jit.script(model)
            else:
                model = torch.compile(model, backend="aot_eager", fullgraph=True)
            model(x)
            with counted_passes() as passes:
                out = model(x)
    torch.compiler.reset()
    assert passes == [2, 0]
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/sdpa.md").read_text()
    with switched_on() as calls:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert len(calls) == 2


TIMM = {
    "vit_tiny_patch16_224": (2, {"img_size": 48, "embed_dim": 48, "depth": 2}),
    # A learned bias for relative positions, with and without the mask of shifted windows.
    "swin_tiny_patch4_window7_224": (
        2,
        {"img_size": 48, "embed_dim": 32, "depths": (2,), "num_heads": (2,), "window_size": 4},
    ),
    # Rotary embedding, and attention pooling with one query.
    "vit_pe_core_tiny_patch16_384": (3, {"img_size": 48, "embed_dim": 48, "depth": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM)
def test_timm(backend, name, monkeypatch):
    timm = pytest.importorskip("timm")
    # Swin calls SDPA only at this level, which TIMM_FUSED_ATTN=2 sets.
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 2)
    attentions, sizes = TIMM[name]
    model = sharpened(timm.create_model(name, num_classes=10, drop_path_rate=0.0, **sizes))
    images = torch.randn(2, 3, 48, 48)
    check_model(backend, model, lambda model, to: model(to(images)), switched_on(), attentions)
