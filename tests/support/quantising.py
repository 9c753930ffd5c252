"""Inputs for foveal.quantise, and the bounds that its results are held to."""

import torch

import foveal
from support import reference
from support.cases import poisoned_allocations

LAYOUT = "cu_seqlens_q", "cu_seqlens_k", "starts_k", "seqlens_q", "seqlens_k"


def lopsided(case):
    """As in real models, the keys have a mean, and each head's queries lie near a few directions."""
    generator = torch.Generator().manual_seed(1)
    key_heads, size = case.k.shape[-2:]
    few = min(size, 4)
    directions = torch.randn(key_heads, few, size, generator=generator)
    directions = directions.repeat_interleave(case.q.shape[-2] // key_heads, 0).to(case.q.device)
    q = case.q / 4 + torch.einsum("...hn,hnd->...hd", case.q[..., :few].float(), directions)
    k = case.k + torch.randn(key_heads, size, generator=generator).to(case.k.device)
    return case.but(q=q.to(case.q.dtype), k=k.to(case.k.dtype))


def quantise(case, centre=True):
    layout = {name: case.options.get(name) for name in LAYOUT}
    return foveal.quantise(*case.inputs, centre=centre, **layout)


def bits(result):
    tensors = result.q, result.k, result.v, result.q_scale, result.k_scale, result.v_scale, result.shift
    return [x.view(torch.uint8) for x in tensors]


def real_values(case, result):
    _, keys = reference.layouts(case.q, case.k, case.options)

    def by_row(scale):
        return keys.scatter(scale[:, :, None, None].expand(-1, -1, keys.longest, 1))

    return (
        result.q.double() * result.q_scale,
        result.k.double() * by_row(result.k_scale),
        result.v.double() * by_row(result.v_scale),
    )


def check_quantised(case, centre=True):
    """q and v round to nearest. Feedback makes k's error a little larger, in directions that matter less."""
    with poisoned_allocations():
        result = quantise(case, centre)
    queries, keys = reference.layouts(case.q, case.k, case.options)
    q8, k8, v8 = real_values(case, result)
    for rows, narrow in (queries, result.q), (keys, result.k), (keys, result.v):
        assert not narrow.float().masked_fill(~rows.padding(), 0).any(), "padding is not 0"
    for rows, wide, rounded in (queries, case.q, q8), (keys, case.v, v8):
        wide = wide.double().masked_fill(rows.padding(), 0)
        # A subnormal's error is at most 2^-10 / 448 of the largest magnitude.
        least = wide.abs().max() / 400_000 if wide.numel() else 0
        assert ((rounded - wide).abs() <= wide.abs() / 16 + least).all()

    q, k = queries.gather(case.q.double()), keys.gather(case.k.double())
    in_use = keys.gather(torch.ones_like(case.k, dtype=torch.double))
    mean = centre * k.sum(2, keepdim=True) / in_use.sum(2, keepdim=True).clamp(min=1)
    centred = k - mean * in_use
    assert ((keys.gather(k8) - centred).norm(dim=(2, 3)) <= 0.04 * centred.norm(dim=(2, 3))).all()
    assert (result.shift is None) == (not centre)
    if centre:
        terms = q * mean.repeat_interleave(q.shape[1] // k.shape[1], 1)
        shift = queries.gather(result.shift.double().mT[..., None])[..., 0]
        assert ((shift - terms.sum(-1)).abs() <= 1e-4 * q.norm(dim=-1) * mean.norm() + 1e-37).all()
    return result
