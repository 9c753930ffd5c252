"""Masks over documents and their parts."""

import torch
from torch import Tensor

from foveal.masks._arguments import (
    Device,
    Integers,
    as_counts,
    as_rows,
    as_tensor,
    check_batch,
    check_causal,
    choose_device,
    move,
    per_sequence,
    require,
)
from foveal.masks._column_mask import ColumnMask
from foveal.masks._intervals import seen_by
from foveal.masks._runs import (
    Runs,
    checked_runs,
    ids_from_lengths,
    ids_from_positions,
    read_documents,
    returning,
    runs_of,
)


def documents(
    *,
    lengths: Integers | None = None,
    ids: Integers | None = None,
    position_ids: Integers | None = None,
    length: int | None = None,
    causal: bool,
    query_length: int | None = None,
) -> ColumnMask:
    """A token sees its own document. Give exactly one of the first three arguments.

    Args:
        lengths: [documents] or [batch, documents], as for `ids_from_lengths`.
        ids: [tokens] or [batch, tokens]. Equal ids make a document, and must be next to each other.
        position_ids: [tokens] or [batch, tokens], as for `ids_from_positions`.
        length: the tokens in a row. Those that `lengths` leaves over form one more document.
        causal: whether a token sees no later one.
        query_length: if given, only this many of the last tokens are queries.
    """
    check_causal(causal)
    if lengths is not None and ids is None and position_ids is None:
        runs = runs_of(ids_from_lengths(lengths, length))
    elif lengths is None and ids is not None and position_ids is None:
        runs = checked_runs("ids", ids)
    elif lengths is None and ids is None and position_ids is not None:
        runs = runs_of(ids_from_positions(position_ids))
    else:
        raise TypeError("give exactly one of lengths, ids and position_ids")
    if length is not None and length != runs.ids.shape[1]:
        raise ValueError(f"length must be None or the tokens in a row, {runs.ids.shape[1]}, not {length!r}")
    return seen_by(None if causal else runs.start, runs.end, query_length=query_length)


def prefix_lm(
    length: int | None = None,
    *,
    prefix_lengths: int | Integers,
    document_ids: Integers | None = None,
    query_length: int | None = None,
    device: Device | None = None,
) -> ColumnMask:
    """A token sees the whole prefix of its document, and whatever else precedes it there.

    Args:
        length: the tokens in a row; not needed with `document_ids`.
        prefix_lengths: an int or [batch]. With `document_ids`, an int, [documents] or [batch, documents],
            indexed by id; a document with a negative id has no prefix.
        document_ids: [tokens] or [batch, tokens]; by default a row is one document.
        query_length: if given, only this many of the last tokens are queries.
        device: by default that of the arguments.
    """
    document = read_documents(document_ids, length, choose_device(device, document_ids, prefix_lengths))
    if document_ids is None:
        prefix = per_sequence("prefix_lengths", prefix_lengths, document.ids)
    else:
        prefix = _prefix_of_each_token(prefix_lengths, document.ids)
    key = document.tokens()
    first = torch.where(key - document.start < prefix, document.start, key)
    return seen_by(first, document.end, query_length=query_length)


def _prefix_of_each_token(prefix_lengths: int | Integers, ids: Tensor) -> Tensor:
    if not isinstance(prefix_lengths, (list, tuple, range)) and getattr(prefix_lengths, "ndim", 0) == 0:
        return (ids >= 0) * per_sequence("prefix_lengths", prefix_lengths, ids)
    table = as_counts("prefix_lengths", prefix_lengths)
    check_batch("prefix_lengths", table, ids)
    count = table.shape[1]
    require(ids < count, "document_ids must be less than the number of documents in prefix_lengths", ids)
    none_first = torch.nn.functional.pad(move(table, ids.device), (1, 0))
    batch = len(ids) if len(table) == 1 else len(table)
    return none_first.expand(batch, -1).gather(1, (ids.clamp(-1, count - 1) + 1).expand(batch, -1))


def shared_prompt(
    answer_ids: Integers, *, document_ids: Integers | None = None, query_length: int | None = None
) -> ColumnMask:
    """Causal; within its document, a token sees the prompt and its own answer.

    Args:
        answer_ids: [tokens] or [batch, tokens]. 0 marks the prompt, and each other id one answer, whose
            tokens must be next to each other. Ids may be used again in another document.
        document_ids: [tokens] or [batch, tokens]; by default a row is one document.
        query_length: if given, only this many of the last tokens are queries.
    """
    answer, document = _read_parts("answer_ids", as_rows("answer_ids", answer_ids), document_ids)
    return seen_by(None, torch.where(answer.ids == 0, document.end, answer.end), query_length=query_length)


def two_way_spans(
    span_ids: Integers, *, document_ids: Integers | None = None, query_length: int | None = None
) -> ColumnMask:
    """Within its document, a token sees all that precede it, and the whole of its own span.

    Args:
        span_ids: [tokens] or [batch, tokens]. 0 is outside any span, and each positive id is one span, whose
            tokens must be next to each other. Ids may be used again in another document. If these are
            bools, each run of True is a span.
        document_ids: [tokens] or [batch, tokens]; by default a row is one document.
        query_length: if given, only this many of the last tokens are queries.
    """
    given = as_tensor("span_ids", span_ids)
    if given.dtype == torch.bool:
        flags = as_rows("span_ids", given.long())
        ids = flags * runs_of(flags).end
    else:
        ids = as_rows("span_ids", given)
        require(ids >= 0, "span_ids must be 0 outside spans and positive inside", ids)
    span, document = _read_parts("span_ids", ids, document_ids)
    first = torch.where(span.ids == 0, span.tokens(), span.start)
    return seen_by(first, document.end, query_length=query_length)


def _read_parts(name: str, ids: Tensor, document_ids: Integers | None) -> tuple[Runs, Runs]:
    """The runs of `ids`, cut at the edges of documents; and the documents."""
    device = choose_device(None, ids, document_ids)
    document = read_documents(document_ids, ids.shape[1], device)
    check_batch(name, ids, document.ids)
    ids = move(ids, device)
    in_one_piece = (ids == 0) | ~returning(ids, document.start)
    require(in_one_piece, f"within a document, equal {name} other than 0 must be next to each other", ids)
    part = runs_of(ids)
    return Runs(ids, part.start.maximum(document.start), part.end.minimum(document.end)), document
