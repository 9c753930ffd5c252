"""transformers' continuous batching against eager attention on one request at a time."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import foveal
from support.backends import gpu_only

transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import continuous_api, model_runner  # noqa: E402

from support.batching import NEW_TOKENS, PROMPTS, assert_greedy, generate_batch, prompt  # noqa: E402
from support.language_models import SMALL, patient, random_model, tokens  # noqa: E402
from support.waits import waits  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The `paged.` prefix is no longer needed")
# Gemma 2 has a softcap, and gpt-oss has sinks. Both mix windows with full layers.
KINDS = ["llama", "mistral", "gemma2", "gpt_oss"]


def pair(kind, name="foveal", device="cpu"):
    """Two models with the same weights, and peaked scores."""
    eager = random_model(kind).to(device).requires_grad_(False)
    for key, parameter in eager.named_parameters():
        if key.endswith("q_proj.weight"):
            parameter.mul_(4)
        elif key.endswith("sinks"):
            parameter.copy_(torch.linspace(-2, 6, len(parameter)))
    ours = copy.deepcopy(eager)
    eager.set_attn_implementation("eager")
    ours.set_attn_implementation(name)
    return ours, eager


@contextmanager
def calls():
    with mock.patch.object(foveal, "attention", wraps=foveal.attention) as spy:
        yield spy.call_args_list


@patient
@pytest.mark.parametrize("kind", KINDS)
def test_tokens_equal_eagers(backend, kind):
    """A GPU also captures graphs and overlaps steps, as transformers does for flash attention."""
    ours, eager = pair(kind, device=backend.device)
    # The experts of gpt-oss read their routing on the host, which a graph cannot capture.
    settings = {"use_cuda_graph": False} if kind == "gpt_oss" else {}
    assert_greedy(eager, generate_batch(ours, **settings))
    assert ours.config._attn_implementation == "foveal"


@patient
@gpu_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_without_graphs(backend, kind):
    ours, eager = pair(kind, device=backend.device)
    assert_greedy(eager, generate_batch(ours, use_cuda_graph=False, use_async_batching=False))


def test_the_name_with_a_prefix():
    ours, eager = pair("gemma2", "paged|foveal")
    assert_greedy(eager, generate_batch(ours))


def test_the_name_with_a_prefix_never_loses_a_mask():
    """transformers 5.27 drops the prefix. In 5.17 it makes no mask under that name."""
    ours, eager = pair("llama", "paged|foveal")
    if ours.config._attn_implementation == "foveal":
        ours.config._attn_implementation = "paged|foveal"
        logits = [model(**tokens("left")).logits[:, 7:] for model in (ours, eager)]
        torch.testing.assert_close(*logits, rtol=0, atol=1e-4)
    else:
        with pytest.raises(ValueError, match="LlamaAttention got no paged cache"):
            ours(**tokens("left"))


@pytest.mark.parametrize("blocks", [None, 0, 3], ids=["table", "no table", "a short table"])
def test_decoding_reads_the_pages_where_they_lie(blocks):
    ours, eager = pair("llama")
    with calls() as made:
        results = generate_batch(ours, max_blocks_per_request=blocks, max_requests_per_batch=2)
    assert_greedy(eager, results)
    assert any("page_table" in call.kwargs for call in made) == (blocks != 0)


@pytest.mark.parametrize("shares", [False, True])
def test_a_shared_prefix_is_computed_once(shares):
    """The requests come one at a time, so that the first has filled the pages."""
    ours, eager = pair("llama")
    prompts = [prompt(16) + prompt(3, seed) for seed in range(3)]
    with calls() as made:
        results = generate_batch(ours, prompts, allow_block_sharing=shares, max_requests_per_batch=1)
    assert_greedy(eager, results, prompts)
    rows = sum(len(call.args[0]) for call in made if "cu_seqlens_q" in call.kwargs)
    assert rows == SMALL["num_hidden_layers"] * (3 * (19 + NEW_TOKENS - 1) - 2 * 16 * shares)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_steps_padded_as_for_a_graph(kind, monkeypatch):
    """transformers then also warms up, with requests that it makes up."""
    always = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(model_runner.ModelRunner, "pad_inputs", always, raising=False)
    ours, eager = pair(kind)
    with calls() as made:
        results = generate_batch(ours, PROMPTS[:3], q_padding_interval_size=8, max_requests_per_batch=4)
    assert_greedy(eager, results, PROMPTS[:3])
    steps = [call for call in made if "cu_seqlens_q" in call.kwargs]
    assert any(call.kwargs["cu_seqlens_q"].numel() == 5 for call in steps)


@pytest.mark.slow
def test_compiled_steps(monkeypatch):
    monkeypatch.setattr(model_runner.ModelRunner, "warmup", lambda *_: None)
    torch.compiler.reset()
    ours, eager = pair("llama")
    config = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    results = generate_batch(ours, PROMPTS[:1], varlen_compile_config=config, decode_compile_config=config)
    assert_greedy(eager, results, PROMPTS[:1])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_step_never_waits(kind):
    (ours, _), found = pair(kind), []
    forward = ours.model.forward

    def watched(*arguments, **keywords):
        with waits() as step:
            out = forward(*arguments, **keywords)
        # transformers 5.27 first measures the keys with an ordinary call.
        if "write_index" in keywords:
            found.append(step)
        return out

    ours.model.forward = watched
    generate_batch(ours)
    assert len(found) >= NEW_TOKENS
    assert not any(found)


def test_an_installed_flash_attention_does_not_take_over(monkeypatch):
    monkeypatch.setattr(continuous_api, "is_flash_attn_2_available", lambda **_: True)
    ours, _ = pair("llama")
    with calls() as made:
        results = generate_batch(ours.bfloat16())
    assert [len(result.generated_tokens) for result in results] == [NEW_TOKENS] * len(PROMPTS)
    assert any("page_table" in call.kwargs for call in made)


def test_other_implementations_are_left_alone():
    ours, eager = pair("llama", "eager")
    with calls() as made:
        assert_greedy(eager, generate_batch(ours))
    assert not made


def test_what_it_cannot_run_is_said():
    def built(kind, **settings):
        config = transformers.AutoConfig.for_model(kind, **SMALL, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="foveal")

    with pytest.raises(ValueError, match="DiffLlamaForCausalLM attends more than once in a layer"):
        generate_batch(built("diffllama"))
    assert "DogeAttention has a mask of its own" in generate_batch(built("doge"))[0].error
    model = built("qwen3")
    model.model.layers[1].self_attn.sliding_window = 3
    assert "Qwen3Attention has a window that its configuration does not" in generate_batch(model)[0].error
    with pytest.raises(ValueError, match="LlamaForCausalLM has is_causal=False"):
        generate_batch(built("llama", is_causal=False))


@pytest.mark.slow
def test_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is", "Once upon a time, in a land far away, there lived a"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="foveal"
    )
    results = generate_batch(model, prompts)
    model.set_attn_implementation("eager")
    assert_greedy(model, results, prompts)
