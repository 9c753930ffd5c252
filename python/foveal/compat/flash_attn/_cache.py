"""The cache arguments of `flash_attn_with_kvcache`, restated for `append_kv` and `attention`."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from foveal._attention._options import Options
from foveal._operations._append import Rotary, append_kv
from foveal._runtime import _dispatch
from foveal.compat._axes import check_axes


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    page_table: Tensor | None
    # Where each sequence's keys end, counting any left padding. None: at the end of its rows.
    ends: Tensor | None

    def options(self, leftpad: Tensor | None) -> Options:
        lengths = self.ends
        if leftpad is not None and lengths is not None:
            check_axes(leftpad, "cache_leftpad", lengths.shape[0])
            lengths = lengths - leftpad
        return {"page_table": self.page_table, "starts_k": leftpad, "seqlens_k": lengths}


def locate(
    q: Tensor, k: Tensor, v: Tensor, ends: int | Tensor | None, rows: Tensor | None, pages: Tensor | None
) -> Cache:
    batch = q.shape[0]
    check_axes(k, "k_cache", "B or pages", "S", "Hk", "D")
    check_axes(v, "v_cache", "B or pages", "S", "Hk", "Dv")
    if isinstance(ends, Tensor):
        check_axes(ends, "cache_seqlens", batch)
    elif ends is not None:
        ends = q.new_full((batch,), operator.index(ends), dtype=torch.int32)
    if rows is not None:
        check_axes(rows, "cache_batch_idx", batch)
        # A row of an unpaged cache is one large page, so picking rows copies nothing.
        pages = rows[:, None] if pages is None else pages.index_select(0, rows)
    elif pages is None and k.shape[0] > batch:
        k, v = k[:batch], v[:batch]
    return Cache(k, v, pages, ends)


def rotary(cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Rotary | None:
    if cos is None and sin is None:
        return None
    if cos is None or sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given; give both or neither")
    return Rotary(cos, sin, interleaved)


def append(
    cache: Cache, q: Tensor, k: Tensor | None, v: Tensor | None, rotary: Rotary | None, queries_advance: bool
) -> tuple[Tensor, Cache]:
    """Returns q, rotated, and the longer cache. Unless they advance, queries share the first position."""
    if k is None or v is None or cache.ends is None:
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"{missing} is None; appending and rotating need k, v and cache_seqlens")
    check_axes(k, "k", q.shape[0], "S", "Hk", "D")
    queries, new_keys = q.shape[1], k.shape[1]
    tensors = cache.k, cache.v, k, v, cache.ends
    if rotary is not None and queries == new_keys and (queries_advance or queries == 1):
        q = append_kv(*tensors, page_table=cache.page_table, rotary=rotary, q=q)
    else:
        # First, so that a refusal leaves the cache as it was.
        if rotary is not None:
            steps = torch.arange(queries, device=q.device) * int(queries_advance)
            q = _rotated(q, cache.ends[:, None] + steps, rotary)
        append_kv(*tensors, page_table=cache.page_table, rotary=rotary)
    return q, cache._replace(ends=cache.ends + new_keys)


def _rotated(q: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """Appends the queries as keys to an empty cache, with a row of the tables for each."""
    for name, table in (("rotary_cos", rotary.cos), ("rotary_sin", rotary.sin)):
        check_axes(table, name, "positions", "pairs")
    last = len(rotary.cos) - 1
    if q.is_cuda:
        # An index out of range would end the CUDA context, so such a query gets NaN instead.
        inside = positions.clamp(0, last)
        q, positions = q.where((inside == positions)[..., None, None], torch.nan), inside
    elif _dispatch.can_skip(q, q, positions) and ((positions < 0) | (positions > last)).any():
        raise ValueError(
            f"rotary_cos has {len(rotary.cos)} positions, but cache_seqlens puts queries at "
            f"{int(positions.min())} to {int(positions.max())}"
        )
    cos, sin = (table.index_select(0, positions.flatten()) for table in (rotary.cos, rotary.sin))
    tokens = q.flatten(0, 1)[None]
    rotated, unused = tokens.new_empty(tokens.shape), tokens.new_empty(tokens.shape)
    empty = q.new_zeros(1, dtype=torch.int32)
    append_kv(rotated, unused, tokens, tokens, empty, rotary=Rotary(cos, sin, rotary.interleaved))
    return rotated.view(q.shape)
