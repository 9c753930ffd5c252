"""attn_implementation="foveal" against transformers' eager attention."""

import functools
from unittest import mock

import pytest
import torch

import foveal
from support.backends import BF16, CPU, GPU, cpu_only, gpu_only, on

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from foveal.compat.transformers import _attention, _mask_options, _masks  # noqa: E402
from support.language_models import (  # noqa: E402
    LENGTH,
    RANDOM_MODELS,
    SMALL,
    assert_near,
    both_passes,
    check_against_eager,
    check_generation,
    patient,
    random_model,
    tokens,
    with_implementation,
)

GPT2, BERT, LLAMA = (
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
TEXTS = ["The capital of France is", "Once upon a time, in a land far away, there lived a"]

GPU_MODELS = ["mistral", "gemma2", "gpt_oss"]


def tokenized(name, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_pretrained_decoders(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="foveal"
    )
    inputs = tokenized(name, "left")
    check_generation(model, inputs, 4)
    # The projections before attention depend on all of it, and cost a fraction of the time.
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in key for part in ("c_attn", "k_proj")))
    check_against_eager(model, **inputs)


@pytest.mark.slow
def test_a_pretrained_encoder():
    model = transformers.AutoModel.from_pretrained(BERT, attn_implementation="foveal")
    check_against_eager(model, **tokenized(BERT, "right"))


@pytest.mark.parametrize("padding", [None, "left", "right", "middle"])
@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_padding(kind, padding):
    check_against_eager(random_model(kind), **tokens(padding))


@patient
@on(CPU.but(dtype=BF16), GPU.but(dtype=BF16))
@pytest.mark.parametrize("kind", GPU_MODELS)
def test_bfloat16_is_as_accurate_as_eager(backend, kind):
    model, run = random_model(kind).to(backend.device, BF16), functools.partial(both_passes, **tokens("left"))
    ours, eager = (with_implementation(name, model, run) for name in ("foveal", "eager"))
    exact = with_implementation("eager", model.float(), run)
    for result, yardstick, wanted in zip(ours, eager, exact, strict=True):
        assert (result - wanted).norm() <= 2 * (yardstick - wanted).norm()


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", *GPU_MODELS])
def test_generation(kind, cache, padding):
    """The window fills up on the way."""
    start = 0 if padding else LENGTH - 3
    inputs = {name: x[:, start:] for name, x in tokens(padding).items()}
    check_generation(random_model(kind), inputs, 6, cache_implementation=cache)


@patient
@gpu_only
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", GPU_MODELS)
def test_generation_on_a_gpu(backend, kind, cache):
    """In float32, where rounding decides no token. A static cache would otherwise be compiled."""
    model = random_model(kind).to(backend.device)
    inputs = {name: x.to(backend.device) for name, x in tokens("left").items()}
    check_generation(model, inputs, 4, cache_implementation=cache, disable_compile=True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks(cache):
    check_generation(
        random_model("gemma2"), tokens("left"), 2, cache_implementation=cache, prefill_chunk_size=8
    )


def test_a_layer_with_no_mask_that_does_not_say_it_is_causal_is_two_way():
    q, k, v = CPU.case((2, 5), (2, 7)).inputs
    out, _ = _attention.attention(torch.nn.Module(), *(x.transpose(1, 2) for x in (q, k, v)), None)
    assert torch.equal(out, foveal.attention(q, k, v))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = random_model("gemma2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check_against_eager(model, use_cache=False, **tokens("left"))


def test_dropout_follows_the_training_flag():
    model = random_model("llama")
    model.set_attn_implementation("foveal")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    assert torch.equal(model(**tokens()).logits, model(**tokens()).logits)
    assert not torch.equal(model.train()(**tokens()).logits, model(**tokens()).logits)


def test_a_users_own_mask():
    model = random_model("mistral")
    visible = torch.rand(2, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.5
    ids, additive = tokens()["input_ids"], torch.where(visible, 0, torch.finfo(torch.float32).min)
    check_against_eager(model, input_ids=ids, attention_mask=additive)
    expected = both_passes(model, input_ids=ids, attention_mask=additive)
    run = functools.partial(both_passes, input_ids=ids, attention_mask=visible)
    assert_near(with_implementation("foveal", model, run), expected)


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_position_biases_and_cross_attention(kind, padding):
    """UMT5's decoder layers also say that they are not causal."""
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    inputs = tokens(padding)
    results = []
    for name in ("foveal", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
        run = functools.partial(both_passes, decoder_input_ids=inputs["input_ids"].flip(1), **inputs)
        results.append(with_implementation(name, model, run))
    assert_near(*results)


@pytest.mark.slow
def test_torch_compile_needs_no_graph_break():
    model, inputs = random_model("gemma2"), tokens("left")
    with torch.no_grad():
        expected = with_implementation("eager", model, lambda model: model(use_cache=False, **inputs).logits)
        model.set_attn_implementation("foveal")
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        real = inputs["attention_mask"].bool()
        assert_near([compiled(use_cache=False, **inputs).logits[real]], [expected[real]])


DOCUMENTS = torch.tensor([[0] * 7 + [1] * 17, [0] * 20 + [1] * 4])
SPANS = torch.tensor([[-1] * 2 + [0] * 6 + [-1] * 7 + [1] * 5 + [2] * 4, [0] * 16 + [-1] * 8])
PREDICATES = {
    "causal": masking_utils.causal_mask_function,
    "two-way": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(5),
    "two-way window": masking_utils.sliding_window_bidirectional_mask_function(3),
    "chunks": masking_utils.chunked_causal_mask_function(4, torch.tensor([3, 0])),
    "packed window": masking_utils.and_masks(
        masking_utils.sliding_window_causal_mask_function(9),
        masking_utils.packed_sequence_mask_function(DOCUMENTS),
    ),
    "spans in a window": masking_utils.and_masks(
        masking_utils.or_masks(masking_utils.causal_mask_function, masking_utils.blockwise_overlay(SPANS)),
        masking_utils.sliding_window_overlay(3),
    ),
    "spans beyond a window": masking_utils.or_masks(
        masking_utils.sliding_window_causal_mask_function(2), masking_utils.blockwise_overlay(SPANS)
    ),
}
DENSE_PREDICATES = {
    "a model's own": lambda batch, head, query, key: (query - key) % 3 == 0,
    "spans that share an id": masking_utils.or_masks(
        masking_utils.causal_mask_function, masking_utils.blockwise_overlay(SPANS.clamp(max=0))
    ),
    "sequences that share an id": masking_utils.packed_sequence_mask_function(SPANS),
}


@pytest.mark.parametrize("name", PREDICATES | DENSE_PREDICATES)
@pytest.mark.parametrize(("q_offset", "kv_offset"), [(0, 0), (torch.tensor(6), 0), (14, 4)], ids=str)
def test_masks_are_linear_and_equal_the_dense_ones(name, q_offset, kv_offset):
    real = torch.rand(2, int(q_offset) + 10, generator=torch.Generator().manual_seed(0)) < 0.8
    arguments = (2, 10, 20, q_offset, kv_offset, (PREDICATES | DENSE_PREDICATES)[name], real)
    mask = _masks.make_mask(*arguments, config=transformers.LlamaConfig(), use_vmap=name in DENSE_PREDICATES)
    if name in PREDICATES:
        q, k = torch.empty(2, 10), torch.empty(2, 20)
        mask = _mask_options.mask_options(mask, _mask_options.Marks(), q, k)["column_mask"].to_dense(10)
    assert torch.equal(mask, masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False))


@cpu_only
@pytest.mark.parametrize("causal", [False, True])
def test_the_keywords_of_a_layer_with_no_mask(backend, causal):
    case = backend.case((2, 9), (2, 12), (4, 2))
    heads_first = [x.transpose(1, 2) for x in case.inputs]
    out, _ = _attention.attention(None, *heads_first, None, is_causal=causal, sliding_window=3)
    assert torch.equal(out, foveal.attention(*case.inputs, causal=causal, window=(2, 2)))


def test_a_window_with_a_size_for_each_side():
    inputs = CPU.case((2, 9), (2, 9)).inputs
    out, _ = _attention.attention(None, *(x.transpose(1, 2) for x in inputs), None, sliding_window=(3, -1))
    assert torch.equal(out, foveal.attention(*inputs, window=(3, None)))


def test_a_keyword_that_the_layers_eager_attention_reads_is_refused(monkeypatch):
    class Layer(torch.nn.Module):
        pass

    def eager(module, query, key, value, attention_mask, scaling, temperature=None, **others):
        raise AssertionError("only its signature is read")

    monkeypatch.setitem(globals(), "eager_attention_forward", eager)
    inputs = CPU.case((2, 9), (2, 9)).inputs
    attend = functools.partial(_attention.attention, Layer(), *(x.transpose(1, 2) for x in inputs), None)
    assert torch.equal(attend(temperature=None, num_items_in_batch=18)[0], foveal.attention(*inputs))
    with pytest.raises(ValueError, match="Layer changes its attention by temperature"):
        attend(temperature=2.0)


@pytest.mark.parametrize("asked", [False, True])
def test_modernberts_deterministic_switch(asked):
    config = transformers.ModernBertConfig(
        **SMALL | {"eos_token_id": 2, "head_dim": 16}, deterministic_flash_attn=asked
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="foveal")
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        model(**tokens())
    assert spy.call_args.kwargs["deterministic"] is (True if asked else None)


def test_what_cannot_be_done_is_said():
    model, ids = random_model("llama"), tokens()["input_ids"]
    model.set_attn_implementation("foveal")
    with pytest.warns(UserWarning, match="keeps no attention weights"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="LlamaAttention got block_indices, but has no indexer"):
        model(ids, block_indices=ids)
    with pytest.raises(TypeError, match=r"attention_mask has dtype torch\.int64"):
        model(ids, attention_mask=torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.int64))
    with pytest.raises(ValueError, match="LlamaAttention changes its attention by sinks"):
        model(ids, sinks=torch.zeros(2, 4, LENGTH, 1))
    config = transformers.BloomConfig(vocab_size=64, n_layer=1)
    with pytest.raises(ValueError, match="does not use transformers' attention interface"):
        transformers.AutoModel.from_config(config, attn_implementation="foveal")(ids)


@pytest.mark.slow
def test_compiled_decoding_with_a_static_cache():
    model = random_model("llama")
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    expected = random_model("llama").generate(**tokens("left"), max_new_tokens=4, do_sample=False)
    model.set_attn_implementation("foveal")
    ours = model.generate(**tokens("left"), max_new_tokens=4, do_sample=False, cache_implementation="static")
    assert ours.tolist() == expected.tolist()
