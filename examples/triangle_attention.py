"""The triangle attention of a protein-structure model, checked and timed against plain PyTorch.

    python examples/triangle_attention.py --length 384

A block updates the pair representation [B, L, L, C] twice. Around the starting node, edge (i, j) attends to
the edges (i, k) of its row, with a bias from (j, k). Around the ending node it attends to the edges (k, j) of
its column, with a bias from (k, i).
"""

import argparse
import functools
import statistics
import timeit
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import foveal

Attend = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], Tensor]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor]) -> Tensor:
    """What `foveal.evoformer_attention` computes, with the scores [B, N, H, L, L] written out."""
    scores = torch.einsum("...ihd,...jhd->...hij", q * q.shape[-1] ** -0.5, k)
    for bias in biases:
        scores = scores + bias
    return torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1), v)


class TriangleAttention(nn.Module):
    def __init__(self, channels: int, heads: int, head_size: int, *, ending_node: bool) -> None:
        super().__init__()
        self.heads, self.ending_node = heads, ending_node
        self.norm = nn.LayerNorm(channels)
        self.to_qkv = nn.Linear(channels, 3 * heads * head_size, bias=False)
        self.to_bias = nn.Linear(channels, heads, bias=False)
        self.to_gate = nn.Linear(channels, heads * head_size)
        self.to_out = nn.Linear(heads * head_size, channels)

    def forward(self, pair: Tensor, mask: Tensor, attend: Attend = foveal.evoformer_attention) -> Tensor:
        """`mask` is bool [B, L, L], and False on padding."""
        pair = self.norm(pair)
        qkv, bias = self.to_qkv(pair), self.to_bias(pair)
        if self.ending_node:
            # Columns become rows. These are views, which foveal reads in place.
            qkv, bias, mask = (x.transpose(1, 2) for x in (qkv, bias, mask))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(-3)  # [B, N, L, H, D]
        key_bias = torch.where(mask, 0, -1e9).to(q.dtype)[:, :, None, None]  # [B, N, 1, 1, L]
        pair_bias = bias.permute(0, 3, 1, 2)[:, None]  # [B, 1, H, L, L]
        out = attend(q, k, v, (key_bias, pair_bias)).flatten(-2)
        if self.ending_node:
            out = out.transpose(1, 2)
        return self.to_out(self.to_gate(pair).sigmoid() * out)


class TriangleBlock(nn.Module):
    def __init__(self, channels: int = 128, heads: int = 4, head_size: int = 32) -> None:
        super().__init__()
        self.channels = channels
        self.starting = TriangleAttention(channels, heads, head_size, ending_node=False)
        self.ending = TriangleAttention(channels, heads, head_size, ending_node=True)

    def forward(self, pair: Tensor, mask: Tensor, attend: Attend = foveal.evoformer_attention) -> Tensor:
        pair = pair + self.starting(pair, mask, attend)
        return pair + self.ending(pair, mask, attend)


def training_step(block: TriangleBlock, pair: Tensor, mask: Tensor, attend: Attend) -> list[Tensor]:
    """The output, and the gradients of a loss by the input and by each weight."""
    pair = pair.detach().requires_grad_()
    out = block(pair, mask, attend)
    loss = (out * mask[..., None]).square().sum()
    return [out.detach(), *torch.autograd.grad(loss, [pair, *block.parameters()])]


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [(result - right).norm() / right.norm() for result, right in zip(results, expected, strict=True)]
    return torch.stack(errors).max().item()


def median_seconds(call: Callable[[], object], device: torch.device) -> float:
    def until_done() -> None:
        call()
        torch.get_device_module(device).synchronize(device)

    return statistics.median(timeit.repeat(until_done, repeat=5, number=1))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--length", type=int, help="residues: by default 384 on a GPU and 96 on the CPU")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    device = torch.device(options.device)
    dtype, length = (torch.float32, 96) if device.type == "cpu" else (torch.bfloat16, 384)
    length = length if options.length is None else options.length
    if length < 2:
        parser.error(f"--length is {length}; it must be at least 2")

    torch.manual_seed(0)
    block = TriangleBlock().to(device, dtype)
    pair = torch.randn(1, length, length, block.channels, dtype=dtype, device=device)
    is_residue = torch.arange(length, device=device) < length - length // 10
    mask = (is_residue[:, None] & is_residue)[None]
    expected = training_step(block.float(), pair.float(), mask, plain_attention)
    block.to(dtype)

    print(f"Forward and backward of one block at L={length}, in {dtype} on {device}")
    errors = {}
    for name, attend in (("plain PyTorch", plain_attention), ("foveal", foveal.evoformer_attention)):
        step = functools.partial(training_step, block, pair, mask, attend)
        errors[name] = largest_error(step(), expected)
        milliseconds = median_seconds(step, device) * 1e3
        print(
            f"{name:>13}: {milliseconds:8.1f} ms, largest relative error against float32 {errors[name]:.1e}"
        )
    if not errors["foveal"] <= 3 * errors["plain PyTorch"] + 1e-4:
        raise SystemExit("foveal's results are further from float32 than rounding explains")


if __name__ == "__main__":
    main()
