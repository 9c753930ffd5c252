"""Attention from its formulas, in ordinary PyTorch. It shares no code with foveal.

Sequences are first copied into a dense [B,H,S,C] batch, in which positions count from each sequence's start.
A new mask goes in `visibility`, and a new score term or dropout in `formula`; autograd does the rest.
"""

import math
from dataclasses import dataclass

import torch

# Beyond this, a row's scores are what fp32 makes of them.
HUGE_SCORE = 1e4


class Rows:
    """Where one side's sequences lie in tensors shaped [B,S,H,C], or [total,H,C] when packed."""

    def __init__(self, tensor, boundaries=None, starts=None, lengths=None):
        self.packed = boundaries is not None
        self.shape = tensor.shape[:-2]
        if self.packed:
            boundaries = boundaries.cpu().long()
            first, end = boundaries[:-1], boundaries[1:]
        else:
            first = torch.zeros(self.shape[0], dtype=torch.long)
            end = first + self.shape[1]
        if starts is not None:
            first = first + starts.cpu()
        lengths = end - first if lengths is None else lengths.cpu().long()

        # One row at least, so that reductions are defined.
        self.longest = max([1, *lengths.tolist()])
        batch, position = (torch.arange(self.longest) < lengths[:, None]).nonzero(as_tuple=True)
        self.lengths, batch, position, row = (
            index.to(tensor.device, non_blocking=True)
            for index in (lengths, batch, position, first[batch] + position)
        )
        self._dense = (batch, position)
        self._stored = (row,) if self.packed else (batch, row)

    def gather(self, tensor):
        dense = tensor.new_zeros(len(self.lengths), self.longest, *tensor.shape[-2:])
        dense[self._dense] = tensor[self._stored]
        return dense.transpose(1, 2)

    def scatter(self, dense, padding=0):
        tensor = dense.new_full((*self.shape, dense.shape[1], dense.shape[3]), padding)
        tensor[self._stored] = dense.transpose(1, 2)[self._dense]
        return tensor

    def padding(self):
        """[B,S,1,1] or [total,1,1]: true on rows that no sequence uses."""
        unused = self.lengths.new_zeros(len(self.lengths), 1, self.longest, 1, dtype=torch.bool)
        return self.scatter(unused, True)


def layouts(q, k, options):
    return (
        Rows(q, options.get("cu_seqlens_q"), None, options.get("seqlens_q")),
        Rows(k, options.get("cu_seqlens_k"), options.get("starts_k"), options.get("seqlens_k")),
    )


def lse_as_rows(lse):
    """From [B,H,S] to [B,S,H,1], or from [H,total] to [total,H,1]."""
    return lse.transpose(-1, -2).unsqueeze(-1)


def rows_as_lse(rows):
    return rows.squeeze(-1).transpose(-1, -2)


def visibility(queries, keys, options):
    """[B,1,Sq,Sk]: whether query i sees key j."""
    device = queries.lengths.device
    i = torch.arange(queries.longest, device=device).view(-1, 1)
    j = torch.arange(keys.longest, device=device)
    query_count, key_count = queries.lengths.view(-1, 1, 1, 1), keys.lengths.view(-1, 1, 1, 1)
    visible = (i < query_count) & (j < key_count)

    align = options.get("align", "bottom_right")
    if isinstance(align, str):
        diagonal = {"bottom_right": key_count - query_count, "top_left": 0}[align]
    else:
        diagonal = align.long().reshape(-1, 1, 1, 1) if isinstance(align, torch.Tensor) else align
    left, right = options.get("window") or (None, None)
    if options.get("causal"):
        visible &= j - i <= diagonal
    if left is not None:
        visible &= j - i - diagonal >= -left
    if right is not None:
        visible &= j - i - diagonal <= right
    return visible


def scale_of(q, options):
    scale = options.get("scale")
    return q.shape[-1] ** -0.5 if scale is None else scale


@dataclass
class Terms:
    """Results and intermediates for a dense batch; those by row have one channel."""

    out: torch.Tensor
    lse: torch.Tensor
    top_score: torch.Tensor
    huge: torch.Tensor
    weights: torch.Tensor
    grad_scores: torch.Tensor
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor


def formula(q, k, v, grad_out, grad_lse, visible, scale, dtype):
    """Both passes, with the result of every step stored in `dtype`.

    With fp64 this is the reference. With the inputs' dtype it is plain PyTorch, softmax(q @ k.T * scale) @ v,
    whose operators compute in at least fp32 and round once. Either way, huge rows keep fp32 scores.
    """
    wide = torch.promote_types(dtype, torch.float32)

    def stored(tensor):
        return tensor.to(dtype).to(wide)

    q, k, v = (tensor.detach().to(wide).requires_grad_() for tensor in (q, k, v))
    empty = ~visible.any(-1, keepdim=True)
    with torch.enable_grad():
        dots = q @ k.mT
        top_score = (dots.detach() * scale).masked_fill(~visible, -math.inf).amax(-1, keepdim=True)
        huge = ~empty & (top_score.abs() > HUGE_SCORE)
        scores = torch.where(huge, (dots * scale).float().to(wide), stored(stored(dots) * scale))
        # An empty row keeps finite scores, or its softmax would put NaN in the gradients.
        masked = scores.masked_fill(~visible, -math.inf).masked_fill(empty, 0)
        weights = stored(masked.softmax(-1)).masked_fill(empty, 0)
        out = stored(weights @ v)
        # Not logsumexp, whose derivative goes through the sum of the maximum and the log, rounded.
        shift = masked.detach().amax(-1, keepdim=True)
        lse = (shift + (masked - shift).exp().sum(-1, keepdim=True).log()).masked_fill(empty, -math.inf)
    grad_scores, *grads = torch.autograd.grad(
        (out, lse), (scores, q, k, v), (grad_out.to(wide), grad_lse.to(wide))
    )
    return Terms(
        out.detach(), lse.detach(), top_score, huge, weights.detach(), grad_scores, *map(stored, grads)
    )
