"""The function that transformers calls in each attention layer."""

import warnings
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal._runtime._strides import unexpanded
from foveal.compat.transformers import (
    _block_selection,
    _documents,
    _flash_branches,
    _models,
    _paged,
    _selection,
    _viewers,
)
from foveal.compat.transformers._mask_options import Marks, mask_options


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    max_length_k: int | Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, S, D] and returns [B, S, H, D]. `others` is whatever else the model's caller passed."""
    for name in _models.attention_keywords(type(module)):
        if others.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} changes its attention by {name}, which foveal does not apply; "
                'use attn_implementation="eager"'
            )
    if output_attentions:
        warnings.warn('foveal keeps no attention weights; use attn_implementation="eager"', stacklevel=2)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    mask = attention_mask
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout_p": dropout}
    if s_aux is not None:
        options["sinks"] = s_aux
    # A model's False is only its default, and must not overrule torch.use_deterministic_algorithms.
    options["deterministic"] = deterministic or None
    biases = [] if position_bias is None else [position_bias]
    selection = block_indices if indices is None else indices
    if _paged.is_paged(others):
        _paged.check_layer(module, mask, position_bias, selection, is_causal, sliding_window)
        starts = cu_seq_lens_q, cu_seq_lens_k
        return _paged.attend(module, q, k, v, *starts, others, options), None
    if block_indices is not None:
        options.update(_block_selection.block_options(module, block_indices, q, k))
        mask = _block_selection.dropped_mask(module, others, q, k) if mask is None else mask
    is_plain = mask is None or _viewers.is_plain(mask)
    if mask is None:
        options["window"] = _window(sliding_window) if _models.keeps_to_window(module) else None
        # make_mask never leaves a causal mask out, so a layer that does not say is two-way.
        options["causal"] = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    elif is_plain:
        options["causal"] = _viewers.is_causal_table(mask) or bool(is_causal)
    elif mask.is_floating_point():
        biases.append(mask)
    elif mask.dtype == torch.bool:
        options["mask"] = mask
    elif not _viewers.is_table(mask):
        raise TypeError(f"attention_mask has dtype {mask.dtype}; it must be bool or floating-point")
    if biases:
        options["bias"] = [_as_bias(bias, q) for bias in biases]

    # An indexer gets a dense mask, which has the documents that positions mark, or no positions at all.
    has_indexer = indices is not None and (mask is None or not _viewers.is_table(mask))
    if has_indexer:
        position_ids = None
    if indices is not None:
        options["key_indices"] = _selection.key_indices(indices, q, k)

    causal = options.get("causal", False) or (mask is not None and _viewers.is_causal_table(mask))
    if cu_seq_lens_q is not None and _flash_branches.has_own_boundaries(module):
        marks = Marks(None, _for_each_row(cu_seq_lens_q, q))
    else:
        marks = _marks_for(module, Marks(position_ids, cu_seq_lens_q, cu_seq_lens_k), mask, causal, q, k)
    # Indices count from the start of the row, and not of the document.
    if marks.cu_seq_lens_q is not None and is_plain and not biases and selection is None:
        options.update(max_seqlen_q=_hint(max_length_q), max_seqlen_k=_hint(max_length_k))
        return _as_sequences(q, k, v, marks.cu_seq_lens_q, marks.cu_seq_lens_k, options), None
    if marks.cu_seq_lens_q is not None and not causal and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"cu_seq_lens_q came with {q.shape[1]} queries and {k.shape[1]} keys a row; beside a two-way or "
            "dense mask it needs as many of each"
        )
    options.update(mask_options(mask, marks, q, k))
    if has_indexer and "column_mask" in options:
        _selection.check_documents(options["key_indices"], mask, options["column_mask"])
    return foveal.attention(q, k, v, **options), None


def paged_attention(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    """For a transformers that makes no mask under the name "paged|foveal"."""
    if not _paged.is_paged(keywords):
        raise ValueError(
            f'{type(module).__name__} got no paged cache, which attn_implementation="paged|foveal" needs. '
            'Outside continuous batching, use attn_implementation="foveal"'
        )
    return attention(module, *arguments, **keywords)


def _marks_for(
    module: torch.nn.Module, given: Marks, mask: Tensor | None, causal: bool, q: Tensor, k: Tensor
) -> Marks:
    """Every layer of a model may get the text's positions and boundaries. They are not meant for all."""
    config = getattr(module, "config", None)
    if not given.are_given() or (config is not None and not _models.reads_text(config)):
        return Marks()
    crosses = not causal and _models.may_cross(module, config)
    if given.positions is None or given.cu_seq_lens_q is not None:
        # A source text was cut at the same boundaries. Other states, such as an image's, are for all to see.
        applies = not crosses or _models.has_source(config)
        return Marks(None, given.cu_seq_lens_q, given.cu_seq_lens_k) if applies else Marks()
    queries_are_keys = q.shape[1] <= k.shape[1] if causal else q.shape[1] == k.shape[1] and not crosses
    if not queries_are_keys or not _documents.can_pack(given.positions, q.shape[0], q.shape[1]):
        return Marks()
    # Where the model takes tables, a dense mask is complete: a user's, or one that has the documents already.
    is_dense = mask is not None and not _viewers.is_table(mask)
    if is_dense and (config is None or _models.mask_form(type(config)) == "any"):
        return Marks()
    return Marks(given.positions)


def _for_each_row(starts: Tensor, q: Tensor) -> Tensor:
    """A tower cuts every row of its batch at the same places."""
    if len(q) == 1:
        return starts
    row_starts = torch.arange(len(q), device=starts.device)[:, None] * q.shape[1]
    return torch.cat((starts[:1], (starts[1:] + row_starts).flatten()))


def _as_sequences(
    q: Tensor, k: Tensor, v: Tensor, starts_q: Tensor, starts_k: Tensor | None, options: dict[str, Any]
) -> Tensor:
    starts_q = starts_q.to(q.device)
    starts_k = starts_q if starts_k is None else starts_k.to(q.device)
    for name, starts, x in (("cu_seq_lens_q", starts_q, q), ("cu_seq_lens_k", starts_k, k)):
        _documents.check_total(name, starts[-1:], starts[-1:] == x.shape[0] * x.shape[1])
    packed = (x.flatten(0, 1) for x in (q, k, v))
    out = foveal.attention(*packed, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, **options)
    return out.unflatten(0, q.shape[:2])


def _window(size: int | tuple[int, int] | None) -> tuple[int | None, ...] | None:
    """An int counts the query's own key. A pair is flash attention's (left, right), with -1 for no limit."""
    if isinstance(size, tuple):
        return tuple(None if side < 0 else side for side in size)
    return None if size is None else (size - 1, size - 1)


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    bias = bias if bias.requires_grad else unexpanded(bias)
    return bias if bias.dtype == q.dtype else bias.float()


def _hint(length: int | Tensor | None) -> int | None:
    """Reading a tensor would synchronise, and the answer is right without it."""
    return None if isinstance(length, Tensor) else length
