"""Masks in which a token mostly sees its neighbours."""

import torch

from foveal.masks._arguments import (
    NO_END,
    Device,
    Integers,
    Window,
    check_causal,
    check_count,
    choose_device,
    per_sequence,
    window_sides,
)
from foveal.masks._column_mask import ColumnMask
from foveal.masks._intervals import seen_by
from foveal.masks._runs import read_documents


def sink_window(
    length: int | None = None,
    *,
    sink_tokens: int | Integers,
    window: Window,
    document_ids: Integers | None = None,
    query_length: int | None = None,
    device: Device | None = None,
) -> ColumnMask:
    """Causal; within its document, a token sees the first `sink_tokens` tokens and its window.

    Args:
        length: the tokens in a row; not needed with `document_ids`.
        sink_tokens: an int or [batch].
        window: (left, right), as in `foveal.attention`. The mask is causal, so `right` changes nothing.
        document_ids: [tokens] or [batch, tokens]; by default a row is one document.
        query_length: if given, only this many of the last tokens are queries.
        device: by default that of the arguments.
    """
    left, _ = window_sides(window)
    document = read_documents(document_ids, length, choose_device(device, document_ids, sink_tokens))
    key = document.tokens()
    is_sink = key - document.start < per_sequence("sink_tokens", sink_tokens, document.ids)
    end = torch.where(is_sink, document.end, document.end.minimum(key + left + 1))
    return seen_by(None, end, query_length=query_length)


def global_window(
    length: int,
    *,
    global_tokens: int | Integers,
    window: Window,
    query_length: int | None = None,
    device: Device | None = None,
) -> ColumnMask:
    """The first `global_tokens` tokens see all and are seen by all. Others also see their window.

    Args:
        length: the tokens in a row.
        global_tokens: an int or [batch].
        window: (left, right), as in `foveal.attention`.
        query_length: if given, only this many of the last tokens are queries.
        device: by default that of the arguments.
    """
    check_count("length", length)
    left, right = window_sides(window)
    key = torch.arange(length, device=choose_device(device, global_tokens))[None]
    count = per_sequence("global_tokens", global_tokens, key)
    is_global = key < count
    first, end = torch.where(is_global, 0, key - right), torch.where(is_global, NO_END, key + left + 1)
    return seen_by(first, end, and_by_leading=count, query_length=query_length)


def chunks(
    length: int | None = None,
    *,
    size: int,
    causal: bool,
    document_ids: Integers | None = None,
    query_length: int | None = None,
    device: Device | None = None,
) -> ColumnMask:
    """Cuts each document into chunks of `size` tokens, from its start. A token sees its own chunk.

    Args:
        length: the tokens in a row; not needed with `document_ids`.
        size: the tokens in a chunk. A document's last chunk may be shorter.
        causal: whether a token sees no later one.
        document_ids: [tokens] or [batch, tokens]; by default a row is one document.
        query_length: if given, only this many of the last tokens are queries.
        device: by default that of the arguments.
    """
    check_count("size", size, least=1)
    check_causal(causal)
    size = min(size, NO_END)
    document = read_documents(document_ids, length, choose_device(device, document_ids))
    key = document.tokens()
    start = key - (key - document.start) % size
    return seen_by(None if causal else start, document.end.minimum(start + size), query_length=query_length)
