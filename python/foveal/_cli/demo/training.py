"""Trains the GPT on Python's documentation. Weights and batches depend only on the recipe."""

import math
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from foveal._cli.demo.model import GPT, CausalAttention

UNTIMED_STEPS = 3
STEPS_PER_REPORT = 10  # reading the loss waits for the GPU


@dataclass(frozen=True, kw_only=True)
class Recipe:
    device: str
    layers: int
    heads: int
    head_size: int
    context: int
    batch: int
    steps: int
    learning_rate: float

    @property
    def bf16(self) -> bool:
        return self.device == "cuda"


class Run(NamedTuple):
    losses: Tensor
    tokens_per_second: float


def documentation() -> Tensor:
    """The bytes of the topics that `help()` shows."""
    text = "\n".join(dict.fromkeys(topics.values()))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()


def train(name: str, attention: CausalAttention, recipe: Recipe, text: Tensor) -> Run:
    torch.manual_seed(0)
    model = GPT(
        attention,
        layers=recipe.layers,
        heads=recipe.heads,
        head_size=recipe.head_size,
        context=recipe.context,
    ).to(recipe.device)
    text = text.to(recipe.device)
    batches = torch.randint(len(text) - recipe.context, (recipe.steps, recipe.batch, 1)).to(recipe.device)
    offsets = torch.arange(recipe.context + 1, device=recipe.device)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate_factor(step, recipe.steps))
    losses = torch.empty(recipe.steps, device=recipe.device)

    progress = tqdm(batches, desc=f"{name:6}", unit="step")
    for step, starts in enumerate(progress):
        if step == UNTIMED_STEPS:
            start = _time_when_idle(recipe.device)
        tokens = text[starts + offsets]
        with torch.autocast(recipe.device, torch.bfloat16, enabled=recipe.bf16):
            logits = model(tokens[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses[step] = loss.detach()
        if (step + 1) % STEPS_PER_REPORT == 0:
            progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    seconds = _time_when_idle(recipe.device) - start
    return Run(losses.cpu(), (recipe.steps - UNTIMED_STEPS) * recipe.batch * recipe.context / seconds)


def _rate_factor(step: int, steps: int) -> float:
    """A linear rise over the first tenth of the steps, and a cosine fall."""
    return min(1.0, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def _time_when_idle(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()
