"""A byte-level GPT with rotary positions, whose attention is an argument."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

CausalAttention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B,S,H,D]

VOCABULARY = 256
ROTARY_BASE = 10_000.0


class Block(nn.Module):
    def __init__(self, attention: CausalAttention, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.attention = attention
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor, rotations: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.from_heads(self.attention(_rotate(q, rotations), _rotate(k, rotations), v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    rotations: Tensor

    def __init__(
        self, attention: CausalAttention, *, layers: int, heads: int, head_size: int, context: int
    ) -> None:
        super().__init__()
        width = heads * head_size
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(attention, heads, head_size) for _ in range(layers))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))
        frequencies = ROTARY_BASE ** -(torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(context)[:, None, None] * frequencies
        self.register_buffer("rotations", torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.rotations)
        return self.to_logits(x)


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)
