"""examples/generate.py gives the tokens that the model gives with its own attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.backends import CPU, FP32, GPU, on

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transformers"), pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def example():
    """Loaded here, so that collecting the tests does not wait for transformers."""
    pytest.importorskip("transformers")
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py")))


def small_model(example):
    torch.manual_seed(0)
    config = example.LlamaForCausalLM.config_class(
        vocab_size=300,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        # Large enough that attention is far from uniform, and decides the tokens.
        initializer_range=0.12,
        attn_implementation="eager",
    )
    return example.LlamaForCausalLM(config).eval()


@on(CPU, GPU.but(dtype=FP32), GPU)
def test_a_small_model_whose_requests_wait_for_pages(backend, example):
    # The served model's own weights: rounding them to fp16 moves a logit by up to 0.05.
    model = small_model(example).to(backend.dtype).float()
    prompts = [torch.randint(300, (length,)).tolist() for length in (70, 1, 150, 16, 33)]
    served = small_model(example).to(backend.device, backend.dtype)
    answers = example.generate(served, prompts, max_new_tokens=12, pages=16)
    assert len({token for answer in answers for token in answer}) > 30
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        assert len(answer) == 12
        # fp16 may prefer a token that is all but tied with the best. The logits' deviation is 1.4.
        shortfall = logits.amax(-1) - logits[range(12), answer]
        assert shortfall.max() <= (0 if backend.dtype == FP32 else 0.05)


def test_a_request_that_can_never_fit_is_refused(example):
    with pytest.raises(ValueError, match="has 2 pages, but the longest request needs 3"):
        example.generate(small_model(example), [[1] * 30], max_new_tokens=3, pages=2)


def test_the_pretrained_model_says_what_it_says_with_its_own_attention(example, capsys):
    example.main(["--device", "cpu", "--max-new-tokens", "10", example.PROMPTS[0]])
    printed = capsys.readouterr().out
    assert "Paris" in printed

    tokenizer = example.AutoTokenizer.from_pretrained(example.MODEL)
    model = example.AutoModelForCausalLM.from_pretrained(
        example.MODEL, dtype=FP32, attn_implementation="eager"
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in example.PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert len(set(map(len, prompts))) > 1
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    assert (
        example.generate(model, prompts, max_new_tokens=12, stop_tokens={tokenizer.eos_token_id}) == expected
    )
