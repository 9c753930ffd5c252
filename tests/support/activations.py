"""Attention inputs of pretrained GPT-2 on real text, kept in build/activations/ after the first capture.

Copy that folder to a machine that cannot download the model.
"""

import difflib
import functools
import heapq
import inspect
import os
import sched
import timeit
import unittest
from pathlib import Path

import torch

MODEL = "openai-community/gpt2"
TOKENS = 1000
DOCUMENTED = (sched, timeit, difflib.SequenceMatcher, heapq, unittest)
CACHE = Path(__file__).parents[2] / "build" / "activations" / "gpt2.pt"


@functools.cache
def load_activations():
    """The two layers with the largest logits, then the one with the smallest."""
    if not CACHE.exists():
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        partial = CACHE.with_suffix(f".{os.getpid()}")
        torch.save(_capture(), partial)
        partial.replace(CACHE)
    return torch.load(CACHE)


def _capture():
    import transformers

    text = " ".join(" ".join(inspect.getdoc(documented) for documented in DOCUMENTED).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    assert tokens.shape == (1, TOKENS)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    projections, outputs = [], []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(
            lambda _module, _inputs, qkv: projections.append(qkv.detach())
        )
        block.attn.c_proj.register_forward_pre_hook(lambda _module, inputs: outputs.append(inputs[0]))
    grads = torch.autograd.grad(model(tokens, labels=tokens).loss, outputs)

    layers = []
    for index, (qkv, grad_out) in enumerate(zip(projections, grads, strict=True)):
        q, k, v = qkv.unflatten(-1, (3, model.config.n_head, -1)).unbind(2)
        logits = torch.einsum("bihd,bjhd->bhij", q, k).tril() * q.shape[-1] ** -0.5
        # Scaled as a loss scaler would, so that fp16 holds it.
        tensors = {"q": q, "k": k, "v": v, "grad_out": (grad_out / grad_out.std()).view_as(v)}
        layers.append(
            {"index": index, "largest_logit": logits.abs().max().item()}
            | {name: tensor.half().contiguous() for name, tensor in tensors.items()}
        )
    layers.sort(key=lambda layer: -layer["largest_logit"])
    return [layers[0], layers[1], layers[-1]]
