"""Attention from its formulas, in ordinary PyTorch. It shares no code with foveal.

Sequences are first copied into a dense [B,H,S,C] batch, in which positions count from each sequence's start.
A new mask goes in `visibility`, and a new score term in `Batch` and `formula`; autograd does the rest.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from support import dropout
from support.functions import ScoreMod, lists_of

# Beyond this, a row's scores are what fp32 makes of them.
HUGE_SCORE = 1e4


class Rows:
    """Where one side's sequences lie in tensors shaped [B,S,H,C], [total,H,C] or [pages,page_size,H,C]."""

    def __init__(self, tensor, boundaries=None, starts=None, lengths=None, page_table=None):
        self.packed, self.paged = boundaries is not None, page_table is not None
        self.shape = tensor.shape[:-2]
        if self.packed:
            boundaries = boundaries.cpu().long()
            first, end = boundaries[:-1], boundaries[1:]
        else:
            sequences, pages = page_table.shape if self.paged else (self.shape[0], 1)
            first = torch.zeros(sequences, dtype=torch.long)
            end = first + pages * self.shape[1]
        if starts is not None:
            first = first + starts.cpu()
        lengths = end - first if lengths is None else lengths.cpu().long()

        # One row at least, so that reductions are defined.
        self.longest = max([1, *lengths.tolist()])
        present = torch.arange(self.longest) < lengths[:, None]
        batch, position = present.nonzero(as_tuple=True)
        outer, row = batch, first[batch] + position
        if self.paged:
            outer, row = page_table.cpu().long()[batch, row // self.shape[1]], row % self.shape[1]
            # A key that no query sees may lack a page. It keeps its position.
            present[batch, position] = in_pool = (outer >= 0) & (outer < self.shape[0])
            batch, position, outer, row = (index[in_pool] for index in (batch, position, outer, row))
        self.lengths, self.present, batch, position, outer, row = (
            x.to(tensor.device, non_blocking=True) for x in (lengths, present, batch, position, outer, row)
        )
        self._dense = (batch, position)
        self._stored = (row,) if self.packed else (outer, row)

    def gather(self, tensor):
        dense = tensor.new_zeros(len(self.lengths), self.longest, *tensor.shape[-2:])
        dense[self._dense] = tensor[self._stored]
        return dense.transpose(1, 2)

    def scatter(self, dense, padding=0):
        tensor = dense.new_empty(*self.shape, dense.shape[1], dense.shape[3])
        tensor[...] = padding
        tensor[self._stored] = dense.transpose(1, 2)[self._dense]
        return tensor

    def padding(self):
        """[B,S,1,1] or [total,1,1]: true on rows that no sequence uses."""
        unused = self.lengths.new_zeros(len(self.lengths), 1, self.longest, 1, dtype=torch.bool)
        return self.scatter(unused, True)


def layouts(q, k, options):
    return (
        Rows(q, options.get("cu_seqlens_q"), None, options.get("seqlens_q")),
        Rows(k, *map(options.get, ("cu_seqlens_k", "starts_k", "seqlens_k", "page_table"))),
    )


def real_values(cache, keys, scale):
    """k or v as [B,Hk,Sk,C]. An fp8 one is multiplied by its scale, with no rounding."""
    if cache.element_size() > 1:
        return keys.gather(cache)
    scale = torch.as_tensor(1 if scale is None else scale, dtype=torch.float32, device=cache.device)
    scale = keys.gather(scale) if scale.dim() > 2 else scale[..., None, None]
    return keys.gather(cache.float()).double() * scale


def lse_as_rows(lse):
    """From [B,H,S] to [B,S,H,1], or from [H,total] to [total,H,1]."""
    return lse.transpose(-1, -2).unsqueeze(-1)


def rows_as_lse(rows):
    return rows.squeeze(-1).transpose(-1, -2)


def biases_of(options):
    bias = options.get("bias")
    return () if bias is None else (bias,) if isinstance(bias, torch.Tensor) else tuple(bias)


def four_axes(shape):
    return (1,) * (4 - len(shape)) + tuple(shape)


def resized(grid, rows, columns):
    """The last two axes cut or filled with zeros to these sizes."""
    return pad(grid, (0, columns - grid.shape[-1], 0, rows - grid.shape[-2]))


def gather_grid(grid, queries, keys):
    """A mask or a bias with four axes, the last two broadcast or as long as the longest sequences."""
    grid = grid.detach().reshape(four_axes(grid.shape))
    rows, columns = grid.shape[2:]
    return resized(grid, 1 if rows == 1 else queries.longest, 1 if columns == 1 else keys.longest)


def sum_like(dense, shape):
    """Sums [B,H,Sq,Sk] along the axes that `shape` broadcasts, and gives it the other sizes of `shape`."""
    shape = four_axes(shape)
    axes = [axis for axis in range(4) if shape[axis] == 1]
    return resized(dense.sum(axes, keepdim=True) if axes else dense, *shape[2:])


def _positions(queries, keys):
    device = queries.lengths.device
    return torch.arange(queries.longest, device=device).view(-1, 1), torch.arange(keys.longest, device=device)


def _diagonal(queries, keys, align):
    if isinstance(align, str):
        return {"bottom_right": (keys.lengths - queries.lengths).view(-1, 1, 1, 1), "top_left": 0}[align]
    return align.long().reshape(-1, 1, 1, 1) if isinstance(align, torch.Tensor) else align


def in_use(queries, keys):
    """[B,1,Sq,Sk]: whether neither query i nor key j is padding."""
    return queries.present[:, None, :, None] & keys.present[:, None, None, :]


def visibility(queries, keys, heads, options):
    """[B,1 or H,Sq,Sk]: whether the masks let query i see key j."""
    i, j = _positions(queries, keys)
    visible = in_use(queries, keys)

    diagonal = _diagonal(queries, keys, options.get("align", "bottom_right"))
    left, right = options.get("window") or (None, None)
    if options.get("causal"):
        visible &= j - i <= diagonal
    if left is not None:
        visible &= j - i - diagonal >= -left
    if right is not None:
        visible &= j - i - diagonal <= right

    if (columns := options.get("column_mask")) is not None:
        if columns.causal:
            visible &= j - i <= _diagonal(queries, keys, columns.align)
        bounds = resized(columns.hidden, keys.longest, 4)[:, :, None].unbind(-1)
        rank = i if columns.ranks is None else ranks_of(columns.ranks, queries.longest)
        hidden = ((bounds[0] <= rank) & (rank < bounds[1])) | ((bounds[2] <= rank) & (rank < bounds[3]))
        visible = visible & ~hidden.repeat_interleave(heads // hidden.shape[1], 1)
    if (mask := options.get("mask")) is not None:
        visible = visible & gather_grid(mask, queries, keys)
    if (indices := options.get("key_indices")) is not None:
        visible = visible & (times_named(queries, keys, heads, indices) > 0)
    if (mask_mod := options.get("mask_mod")) is not None:
        visible = visible & mask_mod(*_places(queries, keys, heads))
    if (block_mask := options.get("block_mask")) is not None:
        visible = visible & in_listed_blocks(block_mask, heads, i, j)
    return visible


def _places(queries, keys, heads):
    """b, h, i and j"""
    b, h = (torch.arange(count, device=queries.lengths.device) for count in (len(queries.lengths), heads))
    return b.view(-1, 1, 1, 1), h.view(-1, 1, 1), *_positions(queries, keys)


def in_listed_blocks(mask, heads, i, j):
    (indices, counts), (block_queries, block_keys) = lists_of(mask), mask.block_size
    if counts is not None:
        indices = indices.where(torch.arange(indices.shape[3], device=j.device) < counts[..., None], -1)
    named = (indices[..., None] == j // block_keys).any(3)
    # A side with no rows still has one here.
    named = pad(named, (0, 0, 0, 1))[:, :, i[:, 0] // block_queries]
    return named.repeat_interleave(heads // named.shape[1], 1)


def times_named(queries, keys, heads, indices):
    """[B,1 or H,Sq,Sk]: how often query i names key j."""
    named = queries.gather(indices.long())
    exists = (named >= 0) & (named < keys.longest)
    counts = named.new_zeros(*named.shape[:3], keys.longest).scatter_add_(3, named * exists, exists.long())
    return counts if counts.shape[1] == 1 else counts.repeat_interleave(heads // counts.shape[1], 1)


def ranks_of(ranks, queries):
    """[B,1,Sq,1]"""
    rows = []
    for row in ranks.tolist():
        given = [min(max(rank, 0), len(row) - 1) for rank in row] if row and row[0] >= 0 else []
        rows.append([*given, *range(len(given), queries)][:queries])
    return torch.tensor(rows, device=ranks.device)[:, None, :, None]


def scale_of(q, options):
    scale = options.get("scale")
    return q.shape[-1] ** -0.5 if scale is None else scale


@dataclass
class Batch:
    """All that a call gives besides q, k and v. Tensors broadcast to [B,H,Sq,Sk]."""

    visible: torch.Tensor
    scale: float
    softcap: float | None
    slopes: torch.Tensor | None
    distance: torch.Tensor | None
    biases: list[torch.Tensor]
    sinks: torch.Tensor
    keep: torch.Tensor | None
    gain: float
    # How often each key counts, if not once.
    repeats: torch.Tensor | None = None
    score_mod: ScoreMod | None = None
    # Its b, h, i and j.
    places: tuple = ()

    @classmethod
    def of(cls, q, queries, keys, options, keep=None):
        heads = q.shape[-2]
        slopes, distance = options.get("alibi_slopes"), None
        if slopes is not None:
            i, j = _positions(queries, keys)
            diagonal = _diagonal(queries, keys, options.get("align", "bottom_right"))
            distance = (i + diagonal - j).abs().double()
            distance = distance.sqrt() if options.get("alibi_distance") == "sqrt" else distance
            slopes = slopes.float().reshape(-1, heads, 1, 1)

        sinks = options.get("sinks")
        sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.detach()
        probability, indices = options.get("dropout_p", 0.0), options.get("key_indices")
        if probability and keep is None:
            shape = (len(queries.lengths), heads, queries.longest, keys.longest)
            keep = dropout.keep_mask(shape, probability, options["rng_state"], q.device)
        return cls(
            visible=visibility(queries, keys, heads, options),
            scale=scale_of(q, options),
            softcap=options.get("softcap"),
            slopes=slopes,
            distance=distance,
            biases=[gather_grid(bias, queries, keys) for bias in biases_of(options)],
            sinks=sinks.float().view(1, heads, 1, 1),
            keep=keep,
            gain=dropout.gain_for(probability),
            repeats=None if indices is None else times_named(queries, keys, heads, indices).clamp(min=1),
            score_mod=options.get("score_mod"),
            places=_places(queries, keys, heads),
        )

    def of_heads(self, heads):
        def part(tensor):
            return tensor if tensor is None or tensor.shape[1] == 1 else tensor[:, heads]

        parts = {
            name: part(getattr(self, name)) for name in ("visible", "slopes", "sinks", "keep", "repeats")
        }
        b, h, i, j = self.places
        return replace(self, biases=list(map(part, self.biases)), places=(b, h[heads], i, j), **parts)

    def addends(self):
        """What is added to the scores, in order."""
        return self.biases if self.slopes is None else [-self.slopes * self.distance, *self.biases]


@dataclass
class Terms:
    """Results and intermediates for a dense batch; those by row have one channel."""

    out: torch.Tensor
    lse: torch.Tensor
    top_score: torch.Tensor
    huge: torch.Tensor
    # The masks' choice, less the scores that a bias made -inf.
    visible: torch.Tensor
    weights: torch.Tensor
    weights_after_dropout: torch.Tensor
    sink_weight: torch.Tensor
    softcap_slope: torch.Tensor | float | None = None
    grad_scores: torch.Tensor | None = None
    grad_sink_by_row: torch.Tensor | None = None
    dq: torch.Tensor | None = None
    dk: torch.Tensor | None = None
    dv: torch.Tensor | None = None
    # That of the score function. `grad_scores` is from before it.
    function_slope: torch.Tensor | float = 1.0
    grad_captured: tuple = ()
    # From a gradient of the function's results to those of its tensors.
    pull_back: Callable | None = None


def formula(q, k, v, grad_out, grad_lse, batch, dtype):
    """Both passes, or with no `grad_out` the forward, with the result of every step stored in `dtype`.

    With fp64 this is the reference. With the inputs' dtype it is plain PyTorch, softmax(q @ k.T * scale) @ v,
    whose operators compute in at least fp32 and round once; ALiBi and an fp32 bias promote the scores to
    fp32. Either way, huge rows keep fp32 scores.
    """
    wide = torch.promote_types(dtype, torch.float32)

    def stored(tensor, dtype=dtype):
        return tensor.to(dtype).to(wide)

    def scores_in(dtype, scaled):
        scores = stored(scaled, dtype)
        if batch.softcap:
            scores = stored(batch.softcap * (scores / batch.softcap).tanh(), dtype)
        for addend in batch.addends():
            dtype = dtype if addend.element_size() == 2 else torch.promote_types(dtype, torch.float32)
            scores = stored(scores + addend.to(wide), dtype)
        return scores, dtype

    def modified(scores, dtype):
        if score_mod is None:
            return scores
        # Padding may hold NaN, which the function's derivative would spread.
        return stored(score_mod(scores.where(batch.visible, 0), *batch.places), dtype)

    score_mod = batch.score_mod and batch.score_mod.with_tensors(
        lambda x: x.detach().to(wide).requires_grad_()
    )

    q, k, v = (tensor.detach().to(wide).requires_grad_() for tensor in (q, k, v))
    sink = batch.sinks.to(wide).expand_as(q[..., :1]).clone().requires_grad_()
    with torch.set_grad_enabled(grad_out is not None):
        dots = q @ k.mT
        unmodified_in_fp32, _ = scores_in(torch.float32, dots * batch.scale)
        in_fp32 = modified(unmodified_in_fp32, torch.float32)
        visible = batch.visible & ~in_fp32.isneginf()
        top_score = in_fp32.detach().masked_fill(~visible, -math.inf).amax(-1, keepdim=True)
        huge = top_score.isfinite() & (top_score.abs() > HUGE_SCORE)
        unmodified, score_dtype = scores_in(dtype, stored(dots) * batch.scale)
        unmodified = torch.where(huge, unmodified_in_fp32, unmodified)
        scores = modified(unmodified, score_dtype)

        # The sink is one more column. A row with nothing at all keeps finite scores, or it would give NaN.
        nothing = top_score.isneginf() & sink.isneginf()
        counted = scores if batch.repeats is None else scores + batch.repeats.to(wide).log()
        logits = torch.cat([counted.masked_fill(~visible, -math.inf), sink], -1).masked_fill(nothing, 0)
        with_sink = stored(logits.softmax(-1)).masked_fill(nothing, 0)
        weights = with_sink[..., :-1]
        kept = weights if batch.keep is None else stored(weights * batch.keep * batch.gain)
        out = stored(kept @ v)
        # Not logsumexp, whose derivative goes through the sum of the maximum and the log, rounded.
        shift = logits.detach().amax(-1, keepdim=True)
        lse = (shift + (logits - shift).exp().sum(-1, keepdim=True).log()).masked_fill(nothing, -math.inf)
    forward = [x.detach() for x in (out, lse, top_score, huge, visible, weights, kept, with_sink[..., -1:])]
    if grad_out is None:
        return Terms(*forward)
    captured = score_mod.tensors if score_mod else ()
    grad_scores, grad_sink, *grads = torch.autograd.grad(
        (out, lse),
        (unmodified, sink, q, k, v, *captured),
        (grad_out.to(wide), grad_lse.to(wide)),
        retain_graph=bool(score_mod),
    )
    slope = 1 - (dots.detach() * batch.scale / batch.softcap).tanh().square() if batch.softcap else 1.0
    terms = Terms(*forward, slope, grad_scores, grad_sink, *map(stored, grads[:3]), grad_captured=grads[3:])
    if score_mod:
        (terms.function_slope,) = torch.autograd.grad(
            scores, unmodified, torch.ones_like(scores), retain_graph=True
        )
        terms.pull_back = lambda grad: torch.autograd.grad(scores, captured, grad, retain_graph=True)
    return terms
