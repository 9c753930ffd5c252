"""Measures what attention in fp8 costs a pretrained language model.

    python examples/fp8_accuracy.py [MODEL]

For each layer it prints the cosine similarity of the attention's output to that in float64. Then it quantises
every layer, and prints the model's perplexity and how far its predictions move, as a KL divergence in nats.
The text is some of Python's own documentation.
"""

import difflib
import heapq
import inspect
import sched
import sys
import timeit
import unittest
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import foveal

TOKENS = 1000
Method = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def unquantised(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return foveal.attention(q, k, v, causal=True, scale=scale)


def scale_for_each_head(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    scales = [x.abs().amax((1, 3), keepdim=True).float() / 448 for x in (q, k, v)]
    q8, k8, v8 = ((x / by).to(torch.float8_e4m3fn) for x, by in zip((q, k, v), scales, strict=True))
    q_scale, k_scale, v_scale = (
        scales[0].expand(*q.shape[:3], 1),
        scales[1][:, 0, :, 0],
        scales[2][:, 0, :, 0],
    )
    return foveal.attention(
        q8, k8, v8, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, causal=True, scale=scale
    )


def quantise(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return foveal.quantise(q, k, v).attend(causal=True, scale=scale)


def similarities(methods: list[Method], q: Tensor, k: Tensor, v: Tensor, scale: float) -> list[float]:
    wide = (x.transpose(1, 2).double() for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *wide, is_causal=True, scale=scale, enable_gqa=True
    )
    outputs = (method(q, k, v, scale).transpose(1, 2).double() for method in methods)
    return [torch.cosine_similarity(out.flatten(), exact.flatten(), 0).item() for out in outputs]


@torch.no_grad()
def log_probabilities(model: Any, tokens: Tensor, method: Method) -> Tensor:
    def attend(
        _module: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, **others: Any
    ) -> tuple[Tensor, None]:
        scale = others.get("scaling") or q.shape[-1] ** -0.5
        q, k, v = (x.transpose(1, 2).half() for x in (q, k, v))
        return method(q, k, v, scale).float(), None

    transformers.AttentionInterface.register("measured", attend)
    model.set_attn_implementation("measured")
    return model(tokens).logits[0, :-1].log_softmax(-1)


def main(name: str = "openai-community/gpt2") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(device).eval()
    pages = (inspect.getdoc(x) or "" for x in (sched, timeit, difflib.SequenceMatcher, heapq, unittest))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(pages).split())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids.to(device)
    methods: list[Method] = [unquantised, scale_for_each_head, quantise]
    layers = []

    def compare(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        layers.append(similarities(methods, q, k, v, scale))
        return unquantised(q, k, v, scale)

    exact = log_probabilities(model, tokens, compare)
    print(f"{'':10}", *(f"{method.__name__:>20}" for method in methods))
    for layer, row in enumerate(layers):
        print(f"layer {layer:<4}", *(f"{cosine:20.4f}" for cosine in row))
    predictions = [log_probabilities(model, tokens, method) for method in methods]
    print(
        "perplexity", *(f"{torch.nn.functional.nll_loss(x, tokens[0, 1:]).exp():20.2f}" for x in predictions)
    )
    print("divergence", *(f"{(exact.exp() * (exact - x)).sum(-1).mean():20.4f}" for x in predictions))


if __name__ == "__main__":
    main(*sys.argv[1:])
