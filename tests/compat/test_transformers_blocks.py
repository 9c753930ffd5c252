"""MiniMax M3, whose indexer chooses each query's blocks of keys, against eager attention."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import foveal
from support.accuracy import Expected
from support.backends import CPU

transformers = pytest.importorskip("transformers")

from foveal.compat.transformers import _attention  # noqa: E402
from support.language_models import (  # noqa: E402
    SMALL,
    assert_near,
    both_passes,
    check_against_eager,
    check_generation,
    patient,
    with_implementation,
)

pytestmark = patient

# In transformers 5.17 an indexer scores padding too, whose states past the first layer differ from eager's.
SPARSE = {"sparse_attention_freq": [1, 0], "sparse_topk_blocks": 2, "sparse_num_index_heads": 2}
# The kernels walk blocks of 64, and look blocks of 4 up in a table.
each_block_size = pytest.mark.parametrize("size", [4, 64])


def minimax(size, device="cpu"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl_text",
        **SMALL,
        moe_layer_freq=[0, 0],
        dense_intermediate_size=32,
        sparse_attention_config=SPARSE | {"sparse_block_size": size},
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device)


def tokens(size, padding=None, device="cpu"):
    """Just under four blocks, of which a query sees two. No padding fills a block."""
    ids = torch.randint(1, 64, (2, 4 * size - 2), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, {"left": slice(3), "right": slice(-3, None), "middle": slice(5, 7), None: slice(0)}[padding]] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


@pytest.fixture
def device(backend):
    """The model is in float32."""
    with foveal.use_backend("sm80" if backend.is_gpu else "cpu"):
        yield backend.device


@each_block_size
@pytest.mark.parametrize("padding", [None, "left", "middle", "right"])
def test_training(device, size, padding):
    check_against_eager(minimax(size, device).train(), use_cache=False, **tokens(size, padding))


@each_block_size
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_into_a_new_block(device, size, cache):
    options = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    check_generation(minimax(size, device), tokens(size, "left", device), 5, **options)


@pytest.mark.parametrize(("size", "option"), [(4, "mask_mod"), (64, "block_mask")])
def test_what_reaches_foveal(size, option):
    model = minimax(size)
    model.set_attn_implementation("foveal")
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        model(**tokens(size))
    assert [option in call.kwargs for call in spy.call_args_list] == [True, False]


@pytest.mark.slow
@each_block_size
def test_torch_compile_needs_no_graph_break(size):
    model, inputs = minimax(size), {**tokens(size, "left"), "use_cache": False}
    expected = with_implementation("eager", model, functools.partial(both_passes, **inputs))
    model.set_attn_implementation("foveal")
    assert_near(both_passes(torch.compile(model, fullgraph=True, backend="eager"), **inputs), expected)


def attend(case, size, indices, mask, **keywords):
    layer = SimpleNamespace(indexer=SimpleNamespace(block_size=size))
    heads_first = (x.transpose(1, 2) for x in case.inputs)
    return _attention.attention(layer, *heads_first, mask, block_indices=indices, **keywords)[0]


@pytest.mark.parametrize("size", [48, 64])
@pytest.mark.parametrize("heads", [1, 2, 4])
def test_block_indices_are_a_set(backend, size, heads):
    indices = torch.randint(-2, 6, (2, heads, 7, 4), generator=torch.Generator().manual_seed(0))
    named = (indices[..., None] == torch.arange(150) // size).any(3).repeat_interleave(4 // heads, 1)
    case = backend.case((2, 7), (2, 150), (4, 2), mask=named.to(backend.device)).forward_only()
    everything = torch.ones(2, 1, 7, 150, dtype=torch.bool, device=backend.device)
    Expected(case).check({"out": attend(case, size, indices.to(backend.device), everything)})


def test_block_indices_that_are_refused():
    case, indices = CPU.case((2, 7), (2, 7), (4, 2)), torch.zeros(2, 2, 7, 3, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"shape \[2, 7, 3\]; it must be \[2, a divisor of 4, 7, n\]"):
        attend(case, 64, indices[:, 0], None)
    with pytest.raises(TypeError, match="block_indices"):
        attend(case, 64, indices.float(), None)
    with pytest.raises(ValueError, match="no mask, so its padding is unknown"):
        attend(case, 64, indices, None)
    layer = minimax(64).model.layers[0].self_attn
    with pytest.raises(ValueError, match="selection of keys by indices, which continuous batching cannot"):
        _attention.attention(layer, *case.inputs, None, block_indices=indices, write_index=[])
