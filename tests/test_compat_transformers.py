"""attn_implementation="foveal" against transformers' eager attention."""

import copy
import functools
from unittest import mock

import pytest
import torch

import foveal
from support.backends import BF16, CPU, GPU, cpu_only, gpu_only, on

transformers = pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from foveal.compat.transformers import _attention, _masks, register  # noqa: E402

register()

GPT2, BERT, LLAMA = (
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
TEXTS = ["The capital of France is", "Once upon a time, in a land far away, there lived a"]

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
RANDOM_MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}
LENGTH = 20
GPU_MODELS = ["mistral", "gemma2", "gpt_oss"]
# The first test in a process also imports much of transformers.
patient = pytest.mark.timeout(150)


@functools.cache
def _random_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL, **RANDOM_MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def random_model(kind):
    return copy.deepcopy(_random_model(kind))


def tokens(padding=None):
    ids = torch.randint(1, 64, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, {"left": slice(7), "right": slice(13, None), "middle": slice(4, 9), None: slice(0)}[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def with_implementation(name, model, run):
    """Also checks that foveal runs exactly when it is named."""
    model.set_attn_implementation(name)
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        result = run(model)
    assert spy.called == (name == "foveal")
    return result


def both_passes(model, **inputs):
    """The outputs at real tokens, and the gradients of the parameters as one vector."""
    out = model(**{name: x.to(model.device) if torch.is_tensor(x) else x for name, x in inputs.items()})[0]
    if (mask := inputs.get("attention_mask")) is not None and mask.dim() == 2:
        out = out[mask.bool()]
    model.zero_grad()
    out.float().sin().sum().backward()
    return out.detach().float(), torch.cat(
        [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    )


def assert_near(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        assert (result - wanted).norm() <= 1e-4 * wanted.norm()


def check_against_eager(model, **inputs):
    run = functools.partial(both_passes, **inputs)
    assert_near(with_implementation("foveal", model, run), with_implementation("eager", model, run))


def check_generation(model, inputs, new_tokens, **options):
    def generate(model):
        return model.generate(
            **inputs,
            max_new_tokens=new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )

    ours, eager = (with_implementation(name, model, generate) for name in ("foveal", "eager"))
    assert ours.sequences.tolist() == eager.sequences.tolist()
    assert_near(ours.logits, eager.logits)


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
@pytest.mark.parametrize("kind", RANDOM_MODELS)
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


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_packed_sequences(kind, boundaries, use_cache):
    model, lengths = random_model(kind), [9, 1, 10]
    inputs = {
        "input_ids": tokens()["input_ids"][:1],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
    }
    # Eager attention separates them only when there is no cache.
    expected = with_implementation("eager", model, functools.partial(both_passes, use_cache=False, **inputs))
    if boundaries:
        starts = torch.tensor([0, 9, 10, 20], dtype=torch.int32)
        inputs.update(cu_seq_lens_q=starts, cu_seq_lens_k=starts, max_length_q=10, max_length_k=10)
    run = functools.partial(both_passes, use_cache=use_cache, **inputs)
    assert_near(with_implementation("foveal", model, run), expected)


def test_the_positions_of_padding_start_no_sequence():
    inputs = {name: x[:1] for name, x in tokens("middle").items()}
    mask = inputs["attention_mask"]
    check_against_eager(random_model("llama"), position_ids=(mask.cumsum(1) - 1) * mask, **inputs)


def test_a_row_with_padding_is_one_sequence_whatever_its_positions():
    inputs = {name: x[:1] for name, x in tokens("right").items()}
    check_against_eager(random_model("llama"), position_ids=torch.arange(LENGTH)[None] % 6, **inputs)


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
@pytest.mark.parametrize("packed", [False, True])
def test_torch_compile_needs_no_graph_break(packed):
    model, inputs = random_model("gemma2"), tokens("left")
    if packed:
        inputs = {"input_ids": inputs["input_ids"][:1], "position_ids": torch.arange(LENGTH)[None] % 12}
    with torch.no_grad():
        expected = with_implementation("eager", model, lambda model: model(use_cache=False, **inputs).logits)
        model.set_attn_implementation("foveal")
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        real = inputs.get("attention_mask", torch.ones(1, LENGTH)).bool()
        assert_near([compiled(use_cache=False, **inputs).logits[real]], [expected[real]])


DOCUMENTS = torch.tensor([[0] * 7 + [1] * 17, [0] * 20 + [1] * 4])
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
    "unknown": masking_utils.or_masks(
        masking_utils.causal_mask_function, masking_utils.blockwise_overlay(DOCUMENTS - 1)
    ),
}


@pytest.mark.parametrize("name", PREDICATES)
@pytest.mark.parametrize(("q_offset", "kv_offset"), [(0, 0), (torch.tensor(6), 0), (14, 4)], ids=str)
def test_masks_are_linear_and_equal_the_dense_ones(name, q_offset, kv_offset):
    real = torch.rand(2, int(q_offset) + 10, generator=torch.Generator().manual_seed(0)) < 0.8
    arguments = (2, 10, 20, q_offset, kv_offset, PREDICATES[name], real)
    mask = _masks.make_mask(*arguments, config=_random_model("llama").config)
    if name != "unknown":
        mask = foveal.masks.ColumnMask(mask).to_dense(10)
    assert torch.equal(mask, masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False))


@cpu_only
@pytest.mark.parametrize("causal", [False, True])
def test_the_keywords_of_a_layer_with_no_mask(backend, causal):
    case = backend.case((2, 9), (2, 12), (4, 2))
    heads_first = [x.transpose(1, 2) for x in case.inputs]
    out, _ = _attention.attention(None, *heads_first, None, is_causal=causal, sliding_window=3)
    assert torch.equal(out, foveal.attention(*case.inputs, causal=causal, window=(2, 2)))


def test_what_cannot_be_done_is_said():
    model, ids = random_model("llama"), tokens()["input_ids"]
    model.set_attn_implementation("foveal")
    with pytest.warns(UserWarning, match="keeps no attention weights"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="LlamaAttention selects keys by indices"):
        model(ids, indices=ids)
    with pytest.raises(TypeError, match=r"attention_mask has dtype torch\.int64"):
        model(ids, attention_mask=torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.int64))
    with pytest.raises(ValueError, match="cu_seq_lens_q needs a batch of 1"):
        model(**tokens("left"), cu_seq_lens_q=torch.tensor([0, LENGTH, 2 * LENGTH]))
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
