"""Cases whose queries name their keys, and latent heads.

A GPU compiles the kernels for key_indices for each dtype, head size, set of features and kind of cache, and
for groups of up to 16, 32, 64 and more heads.
"""

import math

import torch

from support import reference
from support.backends import BF16, CPU, GPU_BACKEND, Backend

CPU_LATENT = CPU.but(dtype=BF16, head_size=576, value_size=512)
GPU_LATENT = Backend(GPU_BACKEND, BF16, 576, 512)


def indexed(case, count, *, shared=False, missing=0.2, seed=0):
    """Each query names `count` random keys of its sequence, some twice. A `missing` share name none."""
    queries, keys = reference.layouts(case.q, case.k, case.options)
    shape = (len(keys.lengths), 1 if shared else case.k.shape[-2], queries.longest, count)
    places, gaps = torch.rand(2, *shape, generator=torch.Generator().manual_seed(seed)).to(case.q.device)
    lengths = keys.lengths.view(-1, 1, 1, 1)
    entries = torch.where((gaps < missing) | (lengths == 0), -1 - 9 * places, places * lengths).int()
    # The entries of padding are never read.
    return case.but(key_indices=queries.scatter(entries, 2**31 - 1))


def with_unnamed_keys_spoilt(case):
    """A copy with NaN in every row of k and v that no query names, for the kernels but not the reference."""
    queries, keys = reference.layouts(case.q, case.k, case.options)
    counts = reference.times_named(queries, keys, case.k.shape[-2], case.options["key_indices"])
    named = (counts * reference.in_use(queries, keys)).sum(2)[..., None].expand(-1, case.k.shape[-2], -1, -1)
    unnamed = keys.scatter(named == 0, True)
    return case.but(k=case.k.masked_fill(unnamed, math.nan), v=case.v.masked_fill(unnamed, math.nan))


def latent(case):
    """v becomes a view of k's leading channels."""
    return case.but(v=case.k[..., : case.v.shape[-1]])
