"""Chooses a size for the machine, trains with both kinds of attention and compares the runs."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._cli._gpu_support import why_no_gpu
from foveal._cli.demo.training import UNTIMED_STEPS, Recipe, documentation, train

ON_CPU = Recipe(
    device="cpu", layers=2, heads=2, head_size=64, context=256, batch=4, steps=100, learning_rate=3e-3
)
# At this length attention is over four fifths of the model's arithmetic.
ON_GPU = Recipe(
    device="cuda", layers=4, heads=2, head_size=128, context=16384, batch=4, steps=150, learning_rate=1e-3
)
FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def foveal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return foveal.attention(q, k, v, causal=True)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def choose_recipe(device: str | None, steps: int | None) -> Recipe:
    if steps is not None and steps <= UNTIMED_STEPS:
        raise ValueError(f"--steps was {steps}; give more than the {UNTIMED_STEPS} steps that are not timed")
    if device != "cpu" and (obstacle := why_no_gpu()):
        if device == "cuda":
            raise ValueError(f"--device was cuda, but {obstacle}; use --device cpu")
        print(f"Using the CPU: {obstacle}.")
        device = "cpu"
    recipe = ON_CPU if device == "cpu" else ON_GPU
    return replace(recipe, steps=steps or recipe.steps)


def run(recipe: Recipe) -> None:
    text = documentation()
    where = (
        torch.cuda.get_device_name() if recipe.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(
        f"Training a GPT on {len(text):,} bytes of Python's documentation, twice from the same seed.\n"
        f"{recipe.layers} layers, {recipe.heads} heads of {recipe.head_size}, {recipe.steps} steps of "
        f"{recipe.batch} x {recipe.context:,} tokens, {'bf16' if recipe.bf16 else 'fp32'}, on {where}.",
        flush=True,
    )
    ours = train("foveal", foveal_attention, recipe, text)
    with sdpa_kernel(FASTEST_FIRST, set_priority=True):
        theirs = train("SDPA", sdpa_attention, recipe, text)

    print(f"\n{'':6} {'first loss':>11} {'last loss':>11} {'tokens/s':>12}")
    for name, (losses, speed) in ("foveal", ours), ("SDPA", theirs):
        print(f"{name:6} {losses[0]:11.4f} {losses[-1]:11.4f} {speed:12,.0f}")
    print(
        f"\nLargest difference between the loss curves: {(ours.losses - theirs.losses).abs().max():.1e}\n"
        f"foveal trains at {ours.tokens_per_second / theirs.tokens_per_second:.2f}x the speed of SDPA. "
        f"Speeds leave out the first {UNTIMED_STEPS} steps, which include any compiling."
    )
